//! The API server: how we reach it, who we are to it, and the few objects that we read and write.
//!
//! The types are our own and hold only what we read, which keeps the binary and its memory small.

mod access;
mod api;
mod certificate;
mod conditions;
mod connection;
pub mod credentials;
mod error;
pub mod events;
#[cfg(test)]
pub(crate) mod fake;
pub mod names;
pub mod objects;
pub mod stored;
#[cfg(test)]
mod tests;
pub mod watch;

pub use access::{Access, Identity, Token};
pub use api::{Api, Selector, escape};
pub use certificate::request_spec;
pub use conditions::set_condition;
pub(crate) use connection::proxy;
pub use error::ApiError;
pub use objects::{Lease, Node, Pod, Resource, Secret};
pub use watch::{Matches, NodeView, SecretView};
