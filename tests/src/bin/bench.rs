//! `make bench`.

use clap::Parser;

fn main() {
    testbed::bench::run(&testbed::bench::Settings::parse());
}
