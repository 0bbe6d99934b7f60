//! The log format, for messages and for the error that ends the process.

use tracing::level_filters::LevelFilter;

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    /// One object per line, with `timestamp`, `level` and `message`
    Json,
}

impl LogFormat {
    /// Must be called at most once.
    pub fn install_subscriber(self, max_level: LevelFilter) {
        let builder = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
        let builder = builder.log_internal_errors(false).with_max_level(max_level);
        match self {
            Self::Text => builder.init(),
            Self::Json => builder.json().flatten_event(true).init(),
        }
    }

    pub fn print_error(self, error: &anyhow::Error) {
        match self {
            Self::Text => eprintln!("error: {error:#}"),
            Self::Json => tracing::error!("{error:#}"),
        }
    }
}
