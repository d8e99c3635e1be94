//! The kubectl plugin.

#[tokio::main]
async fn main() -> std::process::ExitCode {
    evenkeel::cli::main().await
}
