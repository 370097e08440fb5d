//! Encodes a batch as Redis commands. An entry is replaced entirely, regardless of its key's previous type.

use std::{collections::BTreeSet, ops::Range, sync::Arc, time::Duration};

use redis::{Connection, RedisResult, Value};

use super::{RedisFormat, cluster::compute_slot};
use crate::model::{Batch, Write, WriteCause, iter_hash_fields, split_member};

pub const MULTI: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";
/// Number of key and value bytes that are encoded per chunk of a transaction.
const CHUNK_BYTES: usize = 128 << 10;
/// Buffer space reserved for the checkpoint at the end of a transaction.
const CHECKPOINT_RESERVE_BYTES: usize = 2048;
/// Upper bound on a TTL, which keeps the expiry time from overflowing in Redis.
const MAX_TTL_MILLIS: u64 = 1 << 53;

/// A buffer of RESP-encoded commands.
#[derive(Default)]
pub struct CommandBuffer {
    pub bytes: Vec<u8>,
    pub count: usize,
}

impl CommandBuffer {
    pub fn begin_command(&mut self, name: &str, argument_count: usize) -> &mut Self {
        self.count += 1;
        self.push_length(b'*', 1 + argument_count);
        self.push_argument(name.as_bytes())
    }

    pub fn push_argument(&mut self, argument: &[u8]) -> &mut Self {
        self.push_key("", argument)
    }

    /// Sends and clears the buffered bytes. `count` is not reset.
    pub fn flush(&mut self, connection: &mut Connection) -> RedisResult<()> {
        connection.send_packed_command(&self.bytes)?;
        self.bytes.clear();
        Ok(())
    }

    fn push_key(&mut self, prefix: &str, key: &[u8]) -> &mut Self {
        self.push_length(b'$', prefix.len() + key.len());
        self.bytes.extend_from_slice(prefix.as_bytes());
        self.bytes.extend_from_slice(key);
        self.bytes.extend_from_slice(b"\r\n");
        self
    }

    fn push_number(&mut self, number: u64) -> &mut Self {
        self.push_argument(itoa::Buffer::new().format(number).as_bytes())
    }

    fn push_length(&mut self, type_prefix: u8, length: usize) {
        let get_digit = |divisor: usize| b'0' + (length / divisor % 10) as u8;
        match length {
            ..10 => self.bytes.extend_from_slice(&[type_prefix, get_digit(1), b'\r', b'\n']),
            10..100 => self.bytes.extend_from_slice(&[type_prefix, get_digit(10), get_digit(1), b'\r', b'\n']),
            _ => {
                self.bytes.push(type_prefix);
                self.bytes.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
                self.bytes.extend_from_slice(b"\r\n");
            }
        }
    }
}

/// Commands that all address one key. If `count` is above 1, they are sent as a transaction.
pub struct CommandGroup<'a> {
    pub slot: u16,
    pub bytes: &'a [u8],
    pub count: usize,
}

/// Commands that each address one key, and can therefore be routed to a standalone server or a cluster.
#[derive(Default)]
pub struct KeyedCommands {
    pub commands: CommandBuffer,
    /// The hash slot and byte range of each command.
    spans: Vec<(u16, Range<usize>)>,
}

impl KeyedCommands {
    pub fn add_command(&mut self, name: &str, key: &[u8], arguments: &[&[u8]]) {
        self.push_command(name, &[], key, arguments);
    }

    pub fn add_script(&mut self, script: &str, key: &str, arguments: &[&[u8]]) {
        self.push_command("EVAL", &[script.as_bytes(), b"1"], key.as_bytes(), arguments);
    }

    fn push_command(&mut self, name: &str, leading_arguments: &[&[u8]], key: &[u8], trailing_arguments: &[&[u8]]) {
        let start_offset = self.commands.bytes.len();
        self.commands.begin_command(name, leading_arguments.len() + 1 + trailing_arguments.len());
        for argument in leading_arguments.iter().chain([&key]).chain(trailing_arguments) {
            self.commands.push_argument(argument);
        }
        self.spans.push((compute_slot(key), start_offset..self.commands.bytes.len()));
    }

    pub fn iter_groups(&self) -> impl Iterator<Item = CommandGroup<'_>> {
        self.spans.iter().map(|(slot, bytes)| CommandGroup {
            slot: *slot,
            bytes: &self.commands.bytes[bytes.clone()],
            count: 1,
        })
    }
}

/// A batch that is staged to be applied with the next checkpoint.
pub struct StagedBatch {
    pub batch: Arc<Batch>,
    /// Indexes of the writes whose value is not sent. A rejected entry is deleted, because a cache miss is safer than
    /// stale data. A message that was rejected or already delivered is skipped.
    pub omitted_indexes: BTreeSet<usize>,
    /// Indexed by output. Resolved once, so that encoding an entry involves no dynamic dispatch.
    formats: Vec<Option<RedisFormat>>,
}

impl StagedBatch {
    pub fn new(batch: Arc<Batch>, omitted_indexes: BTreeSet<usize>) -> Self {
        let formats =
            batch.destinations.iter().map(|destination| RedisFormat::from_destination(destination.as_ref()?)).collect();
        Self { batch, omitted_indexes, formats }
    }

    /// Returns `None` if `output` belongs to another sink, in which case its writes are ignored.
    pub fn format(&self, output: usize) -> Option<RedisFormat> {
        self.formats[output]
    }

    /// Returns the glob patterns that the batch invalidates.
    pub fn iter_patterns(&self) -> impl Iterator<Item = &[u8]> {
        let is_pattern = |output| self.batch.destination(output).format.has_glob_keys();
        self.batch.writes.iter().filter(move |write| is_pattern(write.output)).map(|write| self.batch.key(write))
    }

    /// Estimates the encoded size of the largest chunk, including the checkpoint.
    pub fn estimate_chunk_bytes(&self) -> usize {
        (self.batch.keys.len() + self.batch.values.len()).min(CHUNK_BYTES) * 3 / 2 + CHECKPOINT_RESERVE_BYTES
    }

    /// Returns the Redis key that `write` addresses, without the target's prefix.
    pub fn redis_key(&self, write: &Write) -> &[u8] {
        let entry = self.batch.key(write);
        if self.batch.destination(write.output).format.has_members() { split_member(entry).0 } else { entry }
    }

    /// Returns the value of the write at `index`, or `None` if the write is a delete or is omitted.
    pub fn value(&self, index: usize) -> Option<&[u8]> {
        let value = self.batch.value(&self.batch.writes[index])?;
        if self.omitted_indexes.contains(&index) { None } else { Some(value) }
    }
}

/// The encoded commands of a batch.
#[derive(Default)]
pub struct EncodedBatch {
    pub commands: CommandBuffer,
    /// The command index and write index of each command that can fail with `WRONGTYPE`.
    fallible_commands: Vec<(usize, usize)>,
    /// The command index and write index of each message.
    message_commands: Vec<(usize, usize)>,
    /// Whether any command can increase the server's memory usage.
    pub may_allocate: bool,
    /// Scratch buffers of `add_writes`, retained to reuse their capacity.
    index_buffers: [Vec<usize>; 4],
}

impl EncodedBatch {
    /// Encodes one chunk of the batch, starting at write `start_index`. Returns the start index of the next chunk.
    pub fn add_chunk(&mut self, staged: &StagedBatch, prefix: &str, start_index: usize) -> usize {
        let mut byte_count = 0;
        let fits_in_chunk = |write: &&Write| {
            let preceding_bytes = byte_count;
            byte_count += write.key.len() + write.value.as_ref().map_or(0, Range::len);
            preceding_bytes < CHUNK_BYTES
        };
        let end_index = start_index + staged.batch.writes[start_index..].iter().take_while(fits_in_chunk).count();
        self.add_writes(staged, prefix, start_index..end_index);
        end_index
    }

    /// Returns the command index and write index of each message among the commands with the indexes `commands`.
    pub fn get_messages(&self, commands: Range<usize>) -> &[(usize, usize)] {
        let find_position = |index| self.message_commands.partition_point(|(command, _)| *command < index);
        &self.message_commands[find_position(commands.start)..find_position(commands.end)]
    }

    /// Returns the indexes of the writes that failed with `WRONGTYPE`. `results` are the replies to the commands from
    /// index `first_command` onwards. Any other error reply is returned as an error.
    pub fn find_type_conflicts(
        &self,
        first_command: usize,
        results: impl IntoIterator<Item = Value>,
    ) -> RedisResult<Vec<usize>> {
        let errors = (first_command..)
            .zip(results)
            .filter_map(|(command, result)| Some((command, result.extract_error().err()?)));
        errors
            .map(|(command, error)| {
                match self.fallible_commands.binary_search_by_key(&command, |(command, _)| *command) {
                    Ok(position) if error.code() == Some("WRONGTYPE") => Ok(self.fallible_commands[position].1),
                    _ => Err(error),
                }
            })
            .collect()
    }

    pub fn add_writes(&mut self, staged: &StagedBatch, prefix: &str, writes: impl Iterator<Item = usize>) {
        let batch = &*staged.batch;
        let commands = &mut self.commands;
        let mut index_buffers = std::mem::take(&mut self.index_buffers);
        let [deletes, strings, members, ungrouped] = &mut index_buffers;
        for index in writes {
            let output = batch.writes[index].output;
            let destination = batch.destination(output);
            let Some(format) = staged.format(output) else { continue };
            match (format, staged.value(index)) {
                (RedisFormat::Json | RedisFormat::String, Some(_)) if destination.ttl.is_none() => strings.push(index),
                (RedisFormat::Hash, Some(value)) => {
                    deletes.push(index);
                    if !value.is_empty() {
                        ungrouped.push(index);
                    }
                }
                (
                    RedisFormat::Hash
                    | RedisFormat::Json
                    | RedisFormat::String
                    | RedisFormat::Invalidate { is_glob: false, .. },
                    None,
                ) => deletes.push(index),
                (RedisFormat::Invalidate { .. }, _) | (RedisFormat::Stream { .. } | RedisFormat::PubSub, None) => {}
                (RedisFormat::HashField | RedisFormat::Set | RedisFormat::SortedSet, _) => members.push(index),
                _ => ungrouped.push(index),
            }
        }

        if !deletes.is_empty() {
            commands.begin_command("DEL", deletes.len());
            for index in deletes.drain(..) {
                commands.push_key(prefix, batch.key(&batch.writes[index]));
            }
        }
        if !strings.is_empty() {
            self.may_allocate = true;
            commands.begin_command("MSET", 2 * strings.len());
            for write in strings.drain(..).map(|index| &batch.writes[index]) {
                commands.push_key(prefix, batch.key(write)).push_argument(batch.value(write).unwrap_or_default());
            }
        }
        self.add_member_writes(staged, prefix, members.drain(..));
        self.add_ungrouped_writes(staged, prefix, ungrouped.drain(..));
        self.index_buffers = index_buffers;
    }

    /// Encodes member writes, grouping each key's additions into one command and its removals into another.
    fn add_member_writes(&mut self, staged: &StagedBatch, prefix: &str, members: impl Iterator<Item = usize>) {
        let batch = &*staged.batch;
        let commands = &mut self.commands;
        let get_grouping_key = |index: usize| {
            let write = &batch.writes[index];
            (write.output, staged.value(index).is_some(), split_member(batch.key(write)).0)
        };
        let with_sort_key = |index| {
            let (_, is_addition, key) = get_grouping_key(index);
            (xxhash_rust::xxh3::xxh3_64(key) << 1 | u64::from(is_addition), index)
        };
        let mut members: Vec<_> = members.map(with_sort_key).collect();
        members.sort_unstable();
        for group in
            members.chunk_by(|left, right| left.0 == right.0 && get_grouping_key(left.1) == get_grouping_key(right.1))
        {
            let (output, is_addition, key) = get_grouping_key(group[0].1);
            let Some(format) = staged.format(output) else { continue };
            let (name, arguments_per_member) = match (format, is_addition) {
                (RedisFormat::HashField, true) => ("HSET", 2),
                (RedisFormat::HashField, false) => ("HDEL", 1),
                (RedisFormat::SortedSet, true) => ("ZADD", 2),
                (RedisFormat::SortedSet, false) => ("ZREM", 1),
                (_, true) => ("SADD", 1),
                (_, false) => ("SREM", 1),
            };
            self.may_allocate |= is_addition;
            self.fallible_commands.push((commands.count, group[0].1));
            commands.begin_command(name, 1 + arguments_per_member * group.len()).push_key(prefix, key);
            for &(_, index) in group {
                let member = split_member(batch.key(&batch.writes[index])).1;
                match (format, staged.value(index)) {
                    (RedisFormat::HashField, Some(value)) => commands.push_argument(member).push_argument(value),
                    (RedisFormat::SortedSet, Some(score)) => commands.push_argument(score).push_argument(member),
                    _ => commands.push_argument(member),
                };
            }
        }
    }

    /// Encodes the writes that cannot be grouped, with separate commands for each.
    fn add_ungrouped_writes(&mut self, staged: &StagedBatch, prefix: &str, ungrouped: impl Iterator<Item = usize>) {
        let batch = &*staged.batch;
        let commands = &mut self.commands;
        for index in ungrouped {
            let write = &batch.writes[index];
            let Some(format) = staged.format(write.output) else { continue };
            let destination = batch.destination(write.output);
            let key = batch.key(write);
            let ttl = destination.ttl.map(|ttl| compute_ttl_millis(ttl, write.cause == WriteCause::Load));
            self.may_allocate = true;
            match (format, batch.value(write).unwrap_or_default()) {
                (RedisFormat::Hash, value) => {
                    commands.begin_command("HSET", 1 + 2 * iter_hash_fields(value).count()).push_key(prefix, key);
                    for (name, content) in iter_hash_fields(value) {
                        commands.push_argument(name).push_argument(content);
                    }
                    if let Some(ttl) = ttl {
                        commands.begin_command("PEXPIRE", 2).push_key(prefix, key).push_number(ttl);
                    }
                }
                (RedisFormat::Stream { max_len }, message) => {
                    self.message_commands.push((commands.count, index));
                    commands.begin_command("XADD", if max_len.is_some() { 7 } else { 4 }).push_key(prefix, key);
                    if let Some(max_len) = max_len {
                        commands.push_argument(b"MAXLEN").push_argument(b"=").push_number(max_len);
                    }
                    commands.push_argument(b"*").push_argument(b"message").push_argument(message);
                }
                (RedisFormat::PubSub, message) => {
                    self.message_commands.push((commands.count, index));
                    commands.begin_command("PUBLISH", 2).push_key(prefix, key).push_argument(message);
                }
                (_, value) => {
                    commands
                        .begin_command("SET", 4)
                        .push_key(prefix, key)
                        .push_argument(value)
                        .push_argument(b"PX")
                        .push_number(ttl.unwrap_or(1));
                }
            }
        }
    }
}

/// Converts `ttl` to milliseconds. Entries written by a warm get a random 75% to 100% of it, which spreads expiry.
fn compute_ttl_millis(ttl: Duration, is_warm_write: bool) -> u64 {
    let ttl_millis = u64::try_from(ttl.as_millis()).unwrap_or(u64::MAX).clamp(1, MAX_TTL_MILLIS);
    if is_warm_write { fastrand::u64(ttl_millis - ttl_millis / 4..=ttl_millis) } else { ttl_millis }
}
