//! The commands for periods, baselines and replays.

mod baselines;
mod learn;
mod period;
mod replay;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each signal's baseline and alert threshold
    Baselines(baselines::BaselinesArgs),
    /// Start, end or list periods with higher thresholds, such as a sale
    #[command(subcommand)]
    Period(period::PeriodCommand),
    /// Test thresholds against a CSV series or a recording
    Replay(replay::ReplayArgs),
    /// Seed the baselines from two weeks of redis_exporter's metrics in Prometheus
    Learn(learn::LearnArgs),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Baselines(command) => command.run().await,
            Self::Period(command) => command.run().await,
            Self::Replay(command) => command.run(),
            Self::Learn(command) => command.run().await,
        }
    }
}
