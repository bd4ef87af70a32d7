//! Putting an image's layers in order. An archive may list them before or after their manifest.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use qshield_findings::{Kind, text};
use serde::Deserialize;

use crate::files::contents::{Contents, joined};
use crate::files::keyed_hash;
use crate::files::platform::{bytes_of, path_of};
use crate::files::reader::Entry;
use crate::pattern::Pattern;

/// Registries refuse a larger manifest.
const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
const MAX_ALL_DOCUMENTS_BYTES: u64 = 32 << 20;
const MAX_PARTS: usize = 10_000;
/// Over all of an archive's images. Docker allows 127 in one.
const MAX_LAYERS: usize = 2000;
/// Findings and programs, times the layers that could hide each.
const MAX_COMPARISONS: usize = 10_000_000;
/// A deeper whiteout is ignored, so its file is still reported.
const MAX_FOLDER_DEPTH: usize = 64;
/// Layers wait here for their manifest, with their findings.
const MAX_WAITING_FINDINGS: usize = 100_000;

/// The names that OCI, `docker save` and Podman give to manifests, configurations and layers.
static PART: Pattern = Pattern::new(
    r"\A(?:manifest\.json|blobs/sha(?:256|512)/[0-9a-f]{64,128}|(?:sha256:)?[0-9a-f]{64}(?:/layer\.tar|\.tar|\.tar\.gz|\.json)?)\z",
);
static DIGEST: Pattern = Pattern::new("[0-9a-f]{12}");
static GO_HYBRID_OFF: Pattern = Pattern::new(r#""GODEBUG=[^"]*\btlsmlkem=0"#);

#[derive(Default)]
pub(super) struct ImageParts {
    parts: BTreeMap<PathBuf, Contents>,
    /// Those that are JSON.
    documents: BTreeMap<PathBuf, Vec<u8>>,
    /// `docker save` stores a repeated layer as a link.
    links: BTreeMap<PathBuf, PathBuf>,
    document_bytes: u64,
    findings: usize,
}

/// As `docker save` lists it.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Image {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

#[derive(Deserialize)]
struct OciManifest {
    config: Descriptor,
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    media_type: String,
    digest: String,
}

pub(in crate::files) fn is_layout(folder: &Path) -> bool {
    folder.join("oci-layout").is_file() && folder.join("blobs").is_dir()
}

pub(super) fn may_be_part(name: &Path) -> bool {
    PART.is_match(&bytes_of(name))
}

/// What an entry of a layer takes away from the layers below: itself, or what its whiteout names.
pub(super) fn hidden_by(name: &Path) -> u64 {
    match bytes_of(name.file_name().unwrap_or_default().as_ref()).strip_prefix(b".wh.") {
        Some(b".wh..opq") => keyed_hash(name.parent().unwrap_or(name)),
        Some(deleted) => keyed_hash(name.with_file_name(path_of(deleted))),
        None => keyed_hash(name),
    }
}

impl ImageParts {
    /// How many bytes to keep of a part of this size, in case it is a manifest.
    pub(super) fn room_for(&self, size: u64) -> u64 {
        let fits = size <= MAX_DOCUMENT_BYTES.min(MAX_ALL_DOCUMENTS_BYTES - self.document_bytes);
        if fits { size } else { 0 }
    }

    /// Gives the contents back unless they may belong to an image.
    pub(super) fn add(
        &mut self,
        entry: Entry<'_>,
        kept: Vec<u8>,
        contents: Contents,
    ) -> Option<Contents> {
        if !entry.is_layer || self.parts.len() >= MAX_PARTS || self.findings > MAX_WAITING_FINDINGS
        {
            return Some(contents);
        }
        if matches!(kept.trim_ascii_start().first(), Some(b'{' | b'[')) {
            self.document_bytes += kept.len() as u64;
            self.documents.insert(entry.name.to_owned(), kept);
        }
        self.findings += contents.size();
        // An archive may have a name twice.
        self.parts.insert(entry.name.to_owned(), contents)
    }

    pub(super) fn add_link(&mut self, name: &Path, target: &Path) {
        if may_be_part(name) && self.links.len() < MAX_PARTS {
            let target = target.strip_prefix("..").unwrap_or(target);
            self.links.insert(name.to_owned(), target.to_owned());
        }
    }

    /// With several images, each one's name stands before its paths.
    pub(super) fn assemble_into(mut self, whole: &mut Contents) {
        let mut images = self.images();
        for layer in images.iter_mut().flat_map(|image| &mut image.layers) {
            *layer = self.links.get(layer).unwrap_or(layer).clone();
        }
        let comparisons = images.iter().flat_map(|image| {
            let layers = image.layers.iter().filter_map(|name| self.parts.get(name));
            layers.map(|one| one.size() * image.layers.len())
        });
        if images.iter().map(|image| image.layers.len()).sum::<usize>() > MAX_LAYERS
            || comparisons.sum::<usize>() > MAX_COMPARISONS
        {
            let reason = "it has over 2,000 layers, or too many for its findings, so they weren't put in order";
            whole.insert(Path::new(""), Contents::unread("image", reason));
            images.clear();
        }
        for image in &images {
            let name = if images.len() > 1 { image.name() } else { String::new() };
            whole.insert(&path_of(name.as_bytes()), self.stacked(image));
        }
        for name in images.iter().flat_map(|image| &image.layers) {
            if let Some(Contents { counts, left_out, .. }) = self.parts.remove(name) {
                whole.insert(name, Contents { counts, left_out, ..Contents::default() });
            }
        }
        self.parts.into_iter().for_each(|(name, other)| whole.insert(&name, other));
    }

    fn images(&self) -> Vec<Image> {
        let saved = self.documents.get(Path::new("manifest.json"));
        if let Some(images) = saved.and_then(|json| serde_json::from_slice(json).ok()) {
            return images;
        }
        let path = |blob: &Descriptor| Path::new("blobs").join(blob.digest.replacen(':', "/", 1));
        let manifests =
            self.documents.values().filter_map(|json| serde_json::from_slice(json).ok());
        let images = manifests.map(|OciManifest { config, layers }| {
            // Signatures and attestations are stored as layers too.
            let layers = layers.iter().filter(|one| one.media_type.contains("tar"));
            Image { config: path(&config), repo_tags: None, layers: layers.map(path).collect() }
        });
        images.filter(|image| !image.layers.is_empty()).collect()
    }

    /// What a container would see, and the private keys that only a lower layer still has.
    fn stacked(&self, image: &Image) -> Contents {
        let layers = Vec::from_iter(image.layers.iter().map(|name| self.parts.get(name)));
        let label =
            |index: usize| format!("{} ({})", index + 1, short_digest(&image.layers[index]));
        let mut all = Contents::default();
        for (index, layer) in layers.iter().enumerate() {
            let hidden_in = |path: &Path| {
                let path = PathBuf::from_iter(path.iter().take(MAX_FOLDER_DEPTH));
                let hashes = Vec::from_iter(path.ancestors().map(keyed_hash));
                let hides = |one: &Contents| hashes.iter().any(|hash| one.hides.contains(hash));
                (index + 1..layers.len()).find(|later| layers[*later].is_some_and(hides))
            };
            let missing = "the manifest lists it, but the archive lacks it; save the image again";
            let (mut findings, mut programs) = match layer {
                Some(layer) => (layer.findings.clone(), layer.programs.clone()),
                None => (Contents::unread("layer", missing).findings, Vec::new()),
            };
            // A file whose first name is deleted goes on under a hard link that isn't.
            let links = layer.iter().flat_map(|layer| &layer.hard_links).rev();
            let moved = links
                .filter(|(name, first)| hidden_in(first).is_some() && hidden_in(name).is_none());
            let moved =
                HashMap::<&Path, &Path>::from_iter(moved.map(|(name, first)| (&**first, &**name)));
            let paths = findings.iter_mut().map(|(path, _)| path);
            for path in paths.chain(programs.iter_mut().map(|program| &mut program.path)) {
                let renamed =
                    |first| Some(joined(moved.get(first)?, path.strip_prefix(first).ok()?));
                if let Some(renamed) = path.ancestors().find_map(renamed) {
                    *path = renamed;
                }
            }
            findings.retain_mut(|(path, finding)| {
                finding.layer = Some(label(index));
                let Some(later) = hidden_in(path) else { return true };
                finding.removed_in = Some(format!("layer {}", label(later)));
                // What wasn't read may be a key.
                matches!(finding.kind, Kind::PrivateKey | Kind::Unread)
            });
            programs.retain(|program| hidden_in(&program.path).is_none());
            programs.iter_mut().for_each(|program| program.layer = Some(label(index)));
            all.insert(Path::new(""), Contents { findings, programs, ..Contents::default() });
        }
        if self.documents.get(&image.config).is_some_and(|json| GO_HYBRID_OFF.is_match(json)) {
            all.programs.iter_mut().for_each(|program| program.turn_off_gos_hybrid());
        }
        all.judge_programs();
        all
    }
}

impl Image {
    fn name(&self) -> String {
        let tag = self.repo_tags.iter().flatten().next();
        tag.map_or_else(|| short_digest(&self.config), |tag| text(tag.as_bytes()).replace('/', "_"))
    }
}

fn short_digest(name: &Path) -> String {
    text(DIGEST.find(&bytes_of(name)).map_or(b"?", |digest| digest.as_bytes()))
}
