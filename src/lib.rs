//! cachewarden watches Redis caches, and names the cause and the culprit when one stops offloading its database.
//!
//! `docs/architecture.md` is the map. This library exists for the binary, its tests and its benchmarks, and makes no
//! promise of a stable interface.

pub mod access_log;
pub mod api_client;
pub mod cli;
pub mod clock;
pub mod collect;
pub mod config;
pub mod daemon;
pub mod demo;
pub mod doctor;
pub mod engine_handle;
pub mod history;
pub mod http;
pub mod metrics;
pub mod notify;
pub mod postmortem;
pub mod protect;
pub mod remedy;
pub mod replay;
pub mod sizing;
pub mod store;
pub mod supervisor;

pub use {
    cachewarden_dispatch as dispatch, cachewarden_engine as engine, cachewarden_keyspace as keyspace,
    cachewarden_model as model, cachewarden_protection as protection, cachewarden_redis_io as redis_io,
};

#[cfg(test)]
mod testing {
    /// The directory of the files that cachewarden 0.1.0 wrote.
    pub const RELEASED_FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.1.0");

    /// Decompresses the state directory of cachewarden 0.1.0 into a temporary directory.
    pub fn unpack_released_state() -> tempfile::TempDir {
        let directory = tempfile::TempDir::new().unwrap();
        for entry in std::fs::read_dir(format!("{RELEASED_FIXTURES}/state")).unwrap() {
            let path = entry.unwrap().path();
            let mut input = flate2::read::GzDecoder::new(std::fs::File::open(&path).unwrap());
            let mut output = std::fs::File::create(directory.path().join(path.file_stem().unwrap())).unwrap();
            std::io::copy(&mut input, &mut output).unwrap();
        }
        directory
    }
}
