//! Links between the docs, and pointers to them from the code.

use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Every text file of the project, with its contents.
fn text_files(folder: &Path) -> Vec<(PathBuf, String)> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let is_ours = |path: &PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        !name.starts_with('.') && name != "target"
    };
    let read = |path: PathBuf| match std::fs::read_to_string(&path) {
        _ if path.is_dir() => text_files(&path),
        text => Vec::from_iter(text.ok().map(|text| (path, text))),
    };
    paths.filter(is_ours).flat_map(read).collect()
}

fn without_code(page: &str) -> String {
    page.split("```").step_by(2).collect()
}

/// `target` may end in an anchor, which is made from a heading as GitHub does.
fn resolves(folder: &Path, target: &str) -> bool {
    let Some((file, anchor)) = target.split_once('#') else { return folder.join(target).exists() };
    let page = without_code(&std::fs::read_to_string(folder.join(file)).unwrap_or_default());
    let headings = page.lines().filter_map(|line| line.strip_prefix('#')?.split_once(' '));
    headings.map(|(_, title)| title.to_lowercase().replace(' ', "-")).any(|title| {
        title.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).eq(anchor.chars())
    })
}

#[test]
fn every_link_and_pointer_leads_to_a_page_and_a_heading() {
    let mut targets = Vec::new();
    for (path, text) in text_files(Path::new(ROOT)) {
        if path.extension().is_some_and(|extension| extension == "md") {
            for rest in without_code(&text).split("](").skip(1) {
                let own = if rest.starts_with('#') { path.to_str().unwrap() } else { "" };
                let target = format!("{own}{}", rest.split(')').next().unwrap());
                targets.push((path.parent().unwrap().to_owned(), target));
            }
        } else {
            for (start, _) in text.match_indices("docs/") {
                let word = text[start..].split(|c: char| !c.is_alphanumeric() && !"/-".contains(c));
                let stem = word.take(1).collect::<String>();
                if text[start + stem.len()..].starts_with(".md") {
                    targets.push((ROOT.into(), format!("{stem}.md")));
                }
            }
        }
    }
    assert!(targets.len() > 100, "only {} links were found", targets.len());
    targets.retain(|(folder, target)| !target.contains("://") && !resolves(folder, target));
    assert!(targets.is_empty(), "{targets:#?}");
}

#[test]
fn the_index_lists_every_page() {
    let (docs, index) = (Path::new(ROOT).join("docs"), include_str!("../../../docs/README.md"));
    for (path, _) in text_files(&docs) {
        let page = path.strip_prefix(&docs).unwrap().to_str().unwrap();
        assert!(page == "README.md" || index.contains(&format!("]({page})")), "{page}");
    }
}
