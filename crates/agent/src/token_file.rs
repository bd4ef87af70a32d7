use std::path::Path;

use anyhow::{Result, anyhow};
use qshield_base::read_text;
use qshield_fleet::Token;

/// Reads an invite or a grant.
pub fn read_token(path: &Path) -> Result<Token> {
    read_text(path, 1 << 20)?.parse().map_err(|why| anyhow!("{}: {why}", path.display()))
}
