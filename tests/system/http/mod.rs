//! HTTP listeners.

mod challenge;
mod curl;
mod grpc;
mod quantum_api;
mod websocket;
