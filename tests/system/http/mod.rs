//! HTTP listeners.

mod challenge;
mod curl;
mod grpc;
mod programs;
mod quantum_api;
mod websocket;
