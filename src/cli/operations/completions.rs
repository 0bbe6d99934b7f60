//! `cachewarden completions`.

use std::io::Write;

use clap::CommandFactory;
use clap_complete::Shell;

const EXAMPLES: &str = "Examples:
  cachewarden completions bash > ~/.local/share/bash-completion/completions/cachewarden
  cachewarden completions zsh > \"${fpath[1]}/_cachewarden\"
  cachewarden completions fish > ~/.config/fish/completions/cachewarden.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Completions {
    /// The shell to generate the script for
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> anyhow::Result<()> {
        // The generator panics if a write fails, as one to a closed pipe does.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut crate::cli::Cli::command(), env!("CARGO_PKG_NAME"), &mut script);
        Ok(std::io::stdout().write_all(&script)?)
    }
}
