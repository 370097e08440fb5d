//! Fencing: prevents a write of a previous writer or attempt from being applied after a write of the current one.
//!
//! A transaction cannot span slots, so entries cannot be conditional on the checkpoint. Connections are fenced instead.
//! A writer names its connection after the lane, lists the connections with that name, verifies the checkpoint's CAS
//! token, kills the other connections, and only then writes. If a stale writer named its connection before the new
//! writer's `CLIENT LIST`, the connection is killed together with its in-flight commands. If it named it afterwards,
//! its own token check fails.

use redis::RedisResult;

use super::{Cluster, nodes::ClusterTopology};
use crate::sink::redis::{connection::Connection, error::ClientResult};

/// The index of each unfenced peer, with the ids of the lane's connections to that peer.
pub(super) struct StaleConnections(Vec<(usize, Vec<String>)>);

fn build_client_command(arguments: &[&str]) -> redis::Cmd {
    let mut command = redis::cmd("CLIENT");
    command.arg(arguments);
    command
}

impl Cluster {
    pub(super) fn find_stale_connections(
        &mut self,
        topology: &ClusterTopology,
        checkpoint_key: &str,
    ) -> ClientResult<StaleConnections> {
        // The key is hashed because a connection name cannot contain spaces.
        let lane_hash =
            xxhash_rust::xxh3::xxh3_64_with_seed(checkpoint_key.as_bytes(), self.settings.database() as u64);
        let name = format!("replicate-{lane_hash:016x}");
        let name_field = format!(" name={name} ");
        let mut stale_connections = Vec::new();
        for primary in &topology.primaries {
            let peer_index = self.get_or_add_peer(&primary.node.address);
            if !self.peers[peer_index].is_fenced {
                let client_list: Vec<u8> = self.run_on_peer(peer_index, |connection| {
                    build_client_command(&["SETNAME", &name]).exec(&mut connection.inner)?;
                    build_client_command(&["LIST"]).query(&mut connection.inner)
                })?;
                let parse_client_id = |line: &str| Some(line.strip_prefix("id=")?.split(' ').next()?.to_owned());
                let client_list = String::from_utf8_lossy(&client_list);
                stale_connections.push((
                    peer_index,
                    client_list.lines().filter(|line| line.contains(&name_field)).filter_map(parse_client_id).collect(),
                ));
            }
        }
        Ok(StaleConnections(stale_connections))
    }

    /// Kills the listed connections and marks their peers as fenced. `CLIENT KILL` skips the calling connection.
    pub(super) fn kill_stale_connections(
        &mut self,
        StaleConnections(stale_connections): StaleConnections,
    ) -> ClientResult<()> {
        for (peer_index, ids) in stale_connections {
            self.run_on_peer(peer_index, |connection| {
                ids.iter().try_for_each(|id| build_client_command(&["KILL", "ID", id]).exec(&mut connection.inner))
            })?;
            self.peers[peer_index].is_fenced = true;
        }
        Ok(())
    }
}

/// Fails if the ACL user may not run the commands that only a cluster target needs. It has no side effects.
pub fn check_cluster_permissions(connection: &mut Connection, has_redirects: bool) -> RedisResult<()> {
    let unused_client_id = i64::MAX.to_string();
    build_client_command(&["LIST", "ID", &unused_client_id]).exec(&mut connection.inner)?;
    build_client_command(&["KILL", "ID", &unused_client_id]).exec(&mut connection.inner)?;
    if has_redirects {
        match redis::cmd("ASKING").exec(&mut connection.inner) {
            // A server that does not implement `ASKING` never sends an `ASK` redirect.
            Err(error) if error.code() == Some("ERR") => {}
            reply => reply?,
        }
    }
    redis::cmd("EVAL").arg("return 0").arg(0).exec(&mut connection.inner)
}
