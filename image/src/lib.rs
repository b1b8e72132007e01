//! A registry client that takes single files out of OCI images.
