//! `dns_sd = true`: each address of a cache's host names is a node.

use std::net::IpAddr;

use super::{Cache, Endpoint, Node};

/// `Err` is the settings key and its error message.
pub(super) fn validate_cache(cache: &Cache) -> Result<(), (&'static str, &'static str)> {
    let has_host_name =
        |node: &Node| matches!(&node.endpoint, Endpoint::Tcp { host, .. } if host.parse::<IpAddr>().is_err());
    let error = match cache {
        Cache { dns_sd: false, .. } => return Ok(()),
        Cache { discover: false, .. } => "requires `discover = true`",
        Cache { sentinel: Some(_), .. } => {
            "cannot be combined with `sentinel_master`, which discovers the nodes itself"
        }
        _ if !cache.nodes.iter().all(has_host_name) => "requires a host name in each URL",
        _ => return Ok(()),
    };
    Err(("dns_sd", error))
}

#[cfg(test)]
mod tests {
    use crate::config::load_from_text;

    #[test]
    fn settings_that_make_it_ineffective_are_rejected() {
        for lines in
            ["url = '10.0.0.1'", "url = '/a.sock'", "url = 'a'\ndiscover = false", "url = 'a'\nsentinel_master = 'b'"]
        {
            let error = load_from_text(&format!("[[cache]]\ndns_sd = true\n{lines}")).unwrap_err();
            assert!(error.contains("cache.dns_sd: "), "{error}");
        }
    }
}
