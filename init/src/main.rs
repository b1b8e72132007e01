//! `gardener-node-init`.

fn main() -> std::process::ExitCode {
    init::main(std::env::args_os())
}
