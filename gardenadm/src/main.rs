//! `gardenadm`, and under its other name `gardener-node-init`.

fn main() -> std::process::ExitCode {
    gardenadm::main(std::env::args_os().collect())
}
