//! A file's name, and what it holds.

use std::sync::LazyLock;

use qshield_discover::files::{Files, Rules, Selection};

use crate::{assess, first_line, saved};

static RULES: LazyLock<Rules> = LazyLock::new(|| Rules::load(&[]).unwrap());

pub fn run(input: &[u8]) {
    let (name, content) = first_line(input);
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    if name.len() < 40 && name.starts_with(char::is_alphabetic) && name.chars().all(is_plain) {
        let (files, path) = (Files::new(&RULES, None, None), saved(name, content));
        files.read(std::slice::from_ref(&path), &Selection::default()).unwrap();
        std::fs::remove_file(path).unwrap();
        assess(files.finish());
    }
}
