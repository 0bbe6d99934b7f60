//! Measures false pages, recall and delay in virtual time. See `docs/detection-benchmark.md`.

use std::process::ExitCode;

use cachewarden_simulation::{Options, USAGE, run_benchmark};

fn main() -> ExitCode {
    let (message, status) =
        match Options::from_arguments(std::env::args().skip(1)).map(|options| run_benchmark(&options)) {
            Ok(Ok(())) => return ExitCode::SUCCESS,
            Ok(Err(error)) => (error, 1),
            Err(error) => (format!("{error}\n{USAGE}"), 2),
        };
    eprintln!("{message}");
    ExitCode::from(status)
}
