//! End-to-end tests that CI has no time for. `make test-release` runs them.

mod userdata;
