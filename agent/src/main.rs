//! The `gardener-node-agent` program.

fn main() -> std::process::ExitCode {
    agent::cli::main(std::env::args_os())
}
