//! What `make packages` makes, on machines that have nothing else of ours.

mod files;
mod images;
mod lifecycle;
