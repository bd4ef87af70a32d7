//! Other implementations' signatures, certificates, keys and traffic, from the folder that
//! `QSHIELD_TEST_DATA` names. `scripts/ci/system-tests` says where they come from.

mod data;

mod acvp;
mod age_files;
mod captures;
mod certificates;
mod composite_signatures;
mod file_scans;
mod kems;
mod keys;
mod tokens;
mod topologies;
