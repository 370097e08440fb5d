//! Parses `CLUSTER NODES` output and computes hash slots.

use std::ops::RangeInclusive;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::sink::redis::{connection::EvictionStats, url::Address};

pub const SLOT_COUNT: usize = 16_384;

/// Returns the hash tag of `key`: the non-empty text between `{` and `}`, which alone determines the slot.
pub fn extract_hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = &key[memchr::memchr(b'{', key)? + 1..];
    Some(&rest[..memchr::memchr(b'}', rest)?]).filter(|tag| !tag.is_empty())
}

pub fn compute_slot(key: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(extract_hash_tag(key).unwrap_or(key)) % SLOT_COUNT as u16
}

/// A line of `CLUSTER NODES`.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub id: String,
    pub address: Address,
    /// The other form of `address` (hostname or IP address), which a redirect may use.
    pub alias: Option<Address>,
    flags: String,
    pub epoch: u64,
    pub slots: Vec<RangeInclusive<u16>>,
    /// `importing` and `migrating` are reported only on the `myself` line.
    pub importing_slots: Vec<u16>,
    pub migrating_slots: Vec<u16>,
}

impl Node {
    /// Parses a `line` returned by `reporter`. TLS sets `prefers_hostnames`, as certificates rarely list IP addresses.
    pub fn parse(line: &str, reporter: &Address, prefers_hostnames: bool) -> Option<Self> {
        let mut fields = line.split_whitespace();
        let id = fields.next()?.into();
        let mut address_parts = fields.next()?.split(',');
        let flags = fields.next()?.into();
        let ip_address = Address::parse(address_parts.next()?.split('@').next()?, reporter)?;
        let hostname = address_parts.next().filter(|hostname| !hostname.is_empty() && !hostname.contains('='));
        let (address, alias) = match hostname.map(|hostname| Address { host: hostname.into(), port: ip_address.port }) {
            Some(hostname_address) if prefers_hostnames => (hostname_address, Some(ip_address)),
            hostname_address => (ip_address, hostname_address),
        };
        let epoch = fields.nth(3)?.parse().ok()?;
        let mut node = Self {
            id,
            address,
            alias,
            flags,
            epoch,
            slots: Vec::new(),
            importing_slots: Vec::new(),
            migrating_slots: Vec::new(),
        };
        let parse_slot = |digits: &str| digits.parse().ok().filter(|slot: &u16| usize::from(*slot) < SLOT_COUNT);
        for slot_field in fields.skip(1) {
            let (first, rest) = slot_field.split_once('-').unwrap_or((slot_field, slot_field));
            match first.strip_prefix('[') {
                Some(digits) if rest.starts_with('<') => node.importing_slots.push(parse_slot(digits)?),
                Some(digits) => node.migrating_slots.push(parse_slot(digits)?),
                None => node.slots.push(parse_slot(first)?..=parse_slot(rest)?),
            }
        }
        Some(node)
    }

    /// Returns the node that stands for all shards behind the proxy at `address`.
    pub fn from_proxy_address(address: &Address) -> Self {
        Self {
            id: "proxy".into(),
            address: address.clone(),
            alias: None,
            flags: "myself,master".into(),
            epoch: 0,
            slots: vec![RangeInclusive::new(0, SLOT_COUNT as u16 - 1)],
            importing_slots: Vec::new(),
            migrating_slots: Vec::new(),
        }
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.split(',').any(|node_flag| node_flag == flag)
    }

    pub fn is_reachable(&self) -> bool {
        !["fail", "fail?", "handshake", "noaddr"].iter().any(|flag| self.has_flag(flag))
    }

    pub fn owns_slot(&self, slot: u16) -> bool {
        self.slots.iter().any(|range| range.contains(&slot))
    }

    pub fn slot_count(&self) -> usize {
        self.slots.iter().map(|range| range.len()).sum()
    }

    pub fn is_resharding(&self) -> bool {
        !self.importing_slots.is_empty() || !self.migrating_slots.is_empty()
    }

    pub fn may_store_keys(&self) -> bool {
        !self.slots.is_empty() || self.is_resharding()
    }
}

pub struct Primary {
    /// The `myself` line of this primary's own `CLUSTER NODES` output.
    pub node: Node,
    pub stats: EvictionStats,
}

/// All primaries of a cluster, including those without slots. At least one primary owns a slot.
pub struct ClusterTopology {
    pub primaries: Vec<Primary>,
    /// Whether the only primary is a proxy, whose shards are unknown.
    pub is_proxy: bool,
}

impl ClusterTopology {
    /// Returns a fingerprint for each slot, which hashes the instances that own, import or migrate it.
    pub fn compute_slot_fingerprints(&self) -> Vec<u64> {
        let mut fingerprints = vec![0_u64; SLOT_COUNT];
        for Primary { node, stats } in &self.primaries {
            let mut hash_slots = |state: &str, slots: &mut dyn Iterator<Item = u16>| {
                let state_hash = xxh3_64_with_seed(state.as_bytes(), stats.instance_hash);
                for slot in slots {
                    fingerprints[usize::from(slot)] ^= state_hash;
                }
            };
            hash_slots("owns", &mut node.slots.iter().cloned().flatten());
            hash_slots("imports", &mut node.importing_slots.iter().copied());
            hash_slots("migrates", &mut node.migrating_slots.iter().copied());
        }
        fingerprints
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn computed_slots_match_redis() {
        assert_eq!(compute_slot(b"123456789"), 0x31C3);
        assert_eq!(compute_slot(b"a{123456789}{b}"), 0x31C3);
        assert_eq!([b"a{}{b}", b"a}b{cd"].map(|key| extract_hash_tag(key)), [None, None]);
    }

    #[test]
    fn node_line_yields_ip_address_or_hostname() {
        let reporter = Address { host: "seed".into(), port: 1 };
        let line = "a1 ::1:7000@17000,one.example myself,master - 0 0 9 connected 0-5 7 [7->-b2] [8-<-b2]";
        let node = Node::parse(line, &reporter, false).unwrap();
        assert_eq!((node.address.to_string(), node.epoch), ("::1:7000".into(), 9));
        assert_eq!((node.slots, node.migrating_slots, node.importing_slots), (vec![0..=5, 7..=7], vec![7], vec![8]));
        assert_eq!(Node::parse(line, &reporter, true).unwrap().address.to_string(), "one.example:7000");
        let node_without_host = Node::parse("a1 :7000@17000 myself,master - 0 0 0 connected", &reporter, true).unwrap();
        assert_eq!(node_without_host.address.to_string(), "seed:7000");
        assert_eq!(Node::parse("a1 h:1@2 master - 0 0 0 connected 0-16384", &reporter, false), None);
    }
}
