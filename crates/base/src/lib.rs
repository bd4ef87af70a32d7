//! The files and units that people write, and the pages that they read. Internal to qshield, with
//! no stable API.

pub mod csv_file;
pub mod page;
pub mod toml_file;
pub mod units;
