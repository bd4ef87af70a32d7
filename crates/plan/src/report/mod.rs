//! A plan as tables, and as one page.

pub(crate) mod curves;
pub(crate) mod html;
pub(crate) mod map;
pub(crate) mod tables;
