//! The REST API. docs/openapi.yaml describes it.

mod http;
mod metrics;
mod observing;
mod routes;
mod server;

pub use self::routes::answer;
pub use self::server::{ApiSource, Server};
