//! `make soak`.

use clap::Parser;

fn main() {
    testbed::soak::run(&testbed::soak::Settings::parse());
}
