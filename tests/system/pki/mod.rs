//! The CA, certificates and revocation.

mod ca_keys;
mod constraints;
mod crl_partitions;
mod issued_chains;
mod key_files;
mod local_ca;
mod openssl_chains;
mod signing_requests;
mod subordinate;
mod tokens;
mod two_roots;
