//! `qshield scan`.

mod advice;
mod files;
mod hosts;
mod live;
mod settings;
