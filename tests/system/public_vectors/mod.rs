//! Other implementations' signatures, certificates and keys, from the folder that
//! `QSHIELD_TEST_DATA` names. `scripts/system-tests` says where they come from.

mod data;

mod certificates;
mod composite_signatures;
mod keys;
