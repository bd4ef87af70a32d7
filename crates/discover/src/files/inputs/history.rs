//! Private keys that were committed to git and are no longer in the files.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use qshield_findings::Kind;

use super::walk::{Selection, is_left_out};
use crate::files::contents::{Contents, joined};
use crate::files::platform::path_of;
use crate::files::reader::Entry;
use crate::files::scope::Scope;
use crate::files::{Files, identity_of};

/// Twice what the Linux kernel has.
const MAX_BLOBS: usize = 6_000_000;
const MAX_FIELD_BYTES: u64 = 64 << 10;

/// One of git's plumbing commands, which run no hook, filter or pager.
struct Git {
    child: Child,
    output: BufReader<PipeReader>,
}

/// The versions of files that have been read.
#[derive(Default)]
struct Blobs {
    ids: HashSet<u128>,
    count: usize,
}

impl Blobs {
    fn is_new(&mut self, id: u128) -> Result<bool> {
        let is_new = self.ids.insert(id);
        self.count += usize::from(is_new);
        ensure!(
            self.count <= MAX_BLOBS,
            "the history has over 6,000,000 versions of files; scan its folders one by one"
        );
        Ok(is_new)
    }
}

impl Files<'_> {
    /// Call it after the files are read, since it leaves out the keys that they still have.
    pub fn read_history(&self, folder: &Path, selection: &Selection) -> Result<()> {
        let mut state = Git::start(folder, "rev-parse --is-shallow-repository", Stdio::null())?;
        let is_shallow = state.field(b'\n')?.is_some_and(|answer| answer == b"true");
        state.finish()?;
        let mut found = Contents::default();
        if is_shallow {
            let reason = "the clone is shallow; run `git fetch --unshallow`";
            found.insert(Path::new(""), Contents::unread("git history", reason));
        }
        let commits =
            Git::start(folder, "rev-list --all --reflog --date-order --reverse", Stdio::null())?;
        let list = "diff-tree --stdin -r -m --root --relative --no-renames --diff-filter=AMT -z";
        let list_input = commits.output.get_ref().try_clone()?;
        let mut changes = Git::start(folder, list, list_input.into())?;
        let mut blobs = Git::start(folder, "cat-file --batch", Stdio::piped())?;
        let is_left_out = is_left_out(folder, selection)?;
        let (mut commit, mut seen) = (String::new(), Blobs::default());
        let mut known_keys = self.results().private_keys.clone();
        while let Some(field) = changes.field(0)? {
            let field = String::from_utf8_lossy(&field).into_owned();
            let [_, mode, _, blob, _] = field.split(' ').collect::<Vec<_>>()[..] else {
                commit = field.chars().take(12).collect();
                continue;
            };
            let name = path_of(&changes.field(0)?.unwrap_or_default());
            let id = u128::from_str_radix(blob.get(..32).unwrap_or_default(), 16)?;
            if !mode.starts_with("100") || is_left_out(&name) || !seen.is_new(id)? {
                continue;
            }
            let mut contents = self.read_blob(&mut blobs, blob, &name)?;
            contents.findings.retain_mut(|(path, key)| {
                key.commit = Some(commit.clone());
                key.removed_in = Some("a later commit or a checkout".to_owned());
                key.kind == Kind::PrivateKey
                    && known_keys
                        .insert(identity_of(&joined(&self.shown(&folder.join(&name)), path), key))
            });
            found.insert(&name, Contents { findings: contents.findings, ..Contents::default() });
        }
        [changes, commits, blobs].into_iter().try_for_each(Git::finish)?;
        self.record_at(&self.shown(folder), found, None);
        Ok(())
    }

    fn read_blob(&self, blobs: &mut Git, id: &str, name: &Path) -> Result<Contents> {
        writeln!(blobs.child.stdin.as_mut().context("git takes no input")?, "{id}")?;
        let header = blobs.field(b'\n')?.unwrap_or_default();
        let size = String::from_utf8_lossy(&header).rsplit(' ').next().map(str::parse::<u64>);
        let Some(Ok(size)) = size else {
            bail!(
                "git lacks a version of {}; clone the repository without --filter",
                name.display()
            );
        };
        let mut blob = (&mut blobs.output).take(size);
        let scope = Scope::PrivateKeysOnly;
        let entry = Entry { name, size, scope, depth: 0, is_layer: false, on_disk: None };
        let contents = self.reader(size).read(entry, &mut blob)?;
        io::copy(&mut blob, &mut io::sink())?;
        blobs.field(b'\n')?;
        Ok(contents)
    }
}

impl Git {
    fn start(folder: &Path, arguments: &str, input: Stdio) -> Result<Self> {
        let mut command = Command::new("git");
        command.arg("-C").arg(folder).args(["-c", "core.fsmonitor=false", "--no-replace-objects"]);
        // A partial clone would fetch what it lacks, with a command that the repository names.
        command.env("GIT_ALLOW_PROTOCOL", "").env("GIT_NO_LAZY_FETCH", "1");
        let (output, its_output) = io::pipe()?;
        command.args(arguments.split(' ')).stdin(input).stdout(its_output);
        let child = command.spawn().context("can't run git, which --git-history needs")?;
        Ok(Self { child, output: BufReader::new(output) })
    }

    fn field(&mut self, end: u8) -> Result<Option<Vec<u8>>> {
        let mut field = Vec::new();
        (&mut self.output).take(MAX_FIELD_BYTES).read_until(end, &mut field)?;
        ensure!(field.is_empty() || field.ends_with(&[end]), "git gave a name over 64 KiB");
        Ok(field.pop().map(|_| field))
    }

    fn finish(mut self) -> Result<()> {
        // It has said why, on standard error.
        ensure!(
            self.child.wait()?.success(),
            "git failed; give --git-history a folder in a repository"
        );
        Ok(())
    }
}

impl Drop for Git {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_history_has_6_million_distinct_versions() {
        let mut seen = Blobs { count: 5_999_999, ..Blobs::default() };
        assert!(seen.is_new(1).unwrap() && !seen.is_new(1).unwrap());
        assert!(seen.is_new(2).unwrap_err().to_string().contains("over 6,000,000"));
    }
}
