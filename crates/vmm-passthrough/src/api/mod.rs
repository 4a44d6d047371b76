//! The REST API. docs/openapi.yaml describes it.

mod http;
mod metrics;
mod observing;
mod routes;
mod server;

pub use self::routes::{Outcome, Vm, answer};
pub use self::server::Server;
