//! The soak's helper inside a node.

use clap::Parser;

fn main() -> anyhow::Result<()> {
    testbed::soak::witness::Order::parse().run()
}
