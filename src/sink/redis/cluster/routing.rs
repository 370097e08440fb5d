//! Routes commands to the nodes that store their keys, following redirects during slot migration.
//!
//! Each command group addresses one key, and a key is always on exactly one node. A slow or stalled migration therefore
//! blocks nothing, whereas it would block a transaction over several keys of the slot.

use std::{collections::BTreeMap, time::Duration};

use redis::{Connection, FromRedisValue, RedisResult, Value};

use super::Cluster;
use crate::{
    error::Error,
    sink::redis::{
        client::KeyReply,
        commands::{CommandGroup, KeyedCommands, MULTI},
        error::{ClientError, ClientResult},
        url::Address,
    },
};

const ASKING: &[u8] = b"*1\r\n$6\r\nASKING\r\n";
const EXEC: &[u8] = b"*1\r\n$4\r\nEXEC\r\n";
/// Maximum number of routing attempts. While a slot changes owner, two nodes can briefly redirect to each other.
const MAX_REDIRECTS: u64 = 24;
/// Increase of the delay between routing attempts.
const REDIRECT_BACKOFF_STEP_MILLIS: u64 = 10;

/// The index of a command group, and the index of the importing peer if the group got an `ASK` redirect.
type RoutedCommand = (usize, Option<usize>);

/// Where to resend a command group.
enum Redirect {
    /// To the slot's owner, after `MOVED` or `TRYAGAIN`.
    SlotOwner,
    /// To the importing peer at this index, after `ASK`.
    ImportingPeer(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ConnectionPolicy {
    Any,
    /// A group for an unfenced peer is not sent, and the topology is marked for refresh.
    FencedOnly,
}

impl Cluster {
    pub fn query_keys<T: FromRedisValue>(&mut self, commands: &KeyedCommands) -> ClientResult<Vec<KeyReply<T>>> {
        let groups: Vec<_> = commands.iter_groups().collect();
        let mut replies = Vec::new();
        replies.resize_with(groups.len(), || None);
        self.send_groups(&groups, ConnectionPolicy::Any, |index, peer_index, reply| {
            replies[index] = Some(KeyReply::new(reply, peer_index)?);
            Ok(())
        })?;
        Ok(replies.into_iter().flatten().collect())
    }

    /// Sends `groups` and calls `on_reply` with each group's index, the index of the peer that ran it, and its reply.
    /// The reply to a transaction is an array. Returns whether every group ran on the first peer that was tried.
    pub(super) fn send_groups(
        &mut self,
        groups: &[CommandGroup<'_>],
        policy: ConnectionPolicy,
        mut on_reply: impl FnMut(usize, usize, Value) -> RedisResult<()>,
    ) -> ClientResult<bool> {
        let mut pending_commands: Vec<RoutedCommand> = (0..groups.len()).map(|index| (index, None)).collect();
        let mut had_no_redirects = true;
        for attempt in 0..MAX_REDIRECTS {
            let mut commands_by_peer = BTreeMap::<usize, Vec<RoutedCommand>>::new();
            for (index, importing_peer) in pending_commands.drain(..) {
                let peer_index = importing_peer.unwrap_or(self.slot_owners[usize::from(groups[index].slot)]);
                if policy == ConnectionPolicy::Any || self.peers[peer_index].is_fenced {
                    commands_by_peer.entry(peer_index).or_default().push((index, importing_peer));
                } else {
                    self.topology_refreshed_at = None;
                    had_no_redirects = false;
                }
            }

            // All requests are sent before any reply is read, so the primaries work in parallel. If one peer fails, the
            // other peers' replies are still processed; otherwise a retry would duplicate their messages.
            let mut errors = Vec::new();
            commands_by_peer.retain(|peer_index, peer_commands| {
                let send_result = self.run_on_peer(*peer_index, |connection| {
                    connection.inner.send_packed_command(&encode_pipeline(groups, peer_commands))
                });
                match send_result {
                    Ok(()) => true,
                    Err(error) => {
                        errors.push(error);
                        false
                    }
                }
            });
            for (peer_index, peer_commands) in commands_by_peer {
                let read_reply = |connection: &mut Connection, (index, importing_peer): &RoutedCommand| {
                    read_group_reply(connection, &groups[*index], importing_peer.is_some())
                };
                let replies: ClientResult<Vec<_>> = self.run_on_peer(peer_index, |connection| {
                    peer_commands.iter().map(|command| read_reply(&mut connection.inner, command)).collect()
                });
                let replies = match replies {
                    Ok(replies) => replies,
                    Err(error) => {
                        errors.push(error);
                        continue;
                    }
                };
                for ((index, _), reply) in peer_commands.into_iter().zip(replies) {
                    match self.handle_redirect(&reply, peer_index, groups[index].slot) {
                        Some(Redirect::SlotOwner) => pending_commands.push((index, None)),
                        Some(Redirect::ImportingPeer(importing_peer)) => {
                            pending_commands.push((index, Some(importing_peer)))
                        }
                        None => {
                            if let Err(error) = on_reply(index, peer_index, reply) {
                                errors.push(ClientError::Redis(self.peers[peer_index].address.clone(), error));
                            }
                        }
                    }
                }
            }
            if let Some(error) = errors.into_iter().next() {
                return Err(error);
            }
            if pending_commands.is_empty() {
                return Ok(had_no_redirects);
            }
            had_no_redirects = false;
            std::thread::sleep(Duration::from_millis(REDIRECT_BACKOFF_STEP_MILLIS * attempt.saturating_sub(1)));
        }
        Err(Error::transient(format!("cluster nodes disagree on the owner of a slot after {MAX_REDIRECTS} redirects"))
            .into())
    }

    /// Returns where to resend a group, or `None` if `reply` is not a redirect. `MOVED` also updates the slot map.
    fn handle_redirect(&mut self, reply: &Value, reporter_index: usize, slot: u16) -> Option<Redirect> {
        let Value::ServerError(error) = reply else { return None };
        if self.is_proxy {
            return None;
        }
        let mut resolve_target_peer = || {
            let address = Address::parse(error.details()?.split(' ').nth(1)?, &self.peers[reporter_index].address)?;
            Some(self.get_or_add_peer(&address))
        };
        match error.code() {
            "TRYAGAIN" => Some(Redirect::SlotOwner),
            "ASK" => Some(Redirect::ImportingPeer(resolve_target_peer()?)),
            "MOVED" => {
                let owner = resolve_target_peer()?;
                self.slot_owners[usize::from(slot)] = owner;
                self.topology_refreshed_at = None;
                Some(Redirect::SlotOwner)
            }
            _ => None,
        }
    }
}

fn encode_pipeline(groups: &[CommandGroup<'_>], peer_commands: &[RoutedCommand]) -> Vec<u8> {
    let byte_count = peer_commands.iter().map(|(index, _)| groups[*index].bytes.len() + MULTI.len() + EXEC.len()).sum();
    let mut pipeline = Vec::with_capacity(byte_count);
    for (index, importing_peer) in peer_commands {
        let group = &groups[*index];
        if importing_peer.is_some() {
            pipeline.extend_from_slice(ASKING);
        }
        if group.count == 1 {
            pipeline.extend_from_slice(group.bytes);
        } else {
            pipeline.extend_from_slice(MULTI);
            pipeline.extend_from_slice(group.bytes);
            pipeline.extend_from_slice(EXEC);
        }
    }
    pipeline
}

/// Reads all replies to `group`. Returns the first error reply, which is the cause of any others, or the last reply.
fn read_group_reply(
    connection: &mut Connection,
    group: &CommandGroup<'_>,
    has_asking_prefix: bool,
) -> RedisResult<Value> {
    // A transaction has two additional replies, to `MULTI` and `EXEC`.
    let reply_count = usize::from(has_asking_prefix) + if group.count == 1 { 1 } else { group.count + 2 };
    let mut reply = Value::Nil;
    for _ in 0..reply_count {
        let next_reply = connection.recv_response()?;
        if !matches!(reply, Value::ServerError(_)) {
            reply = next_reply;
        }
    }
    Ok(reply)
}
