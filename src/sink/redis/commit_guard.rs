//! Makes the checkpoint of a transaction conditional on the success of all its other commands.
//!
//! Redis continues a transaction after one of its commands fails, for example because an ACL changed before `EXEC` or
//! because a key has another type. A checkpoint that was stored regardless would skip that write after a crash. The
//! transaction therefore starts with a script that records the server's count of error replies, and ends with a script
//! that stores the checkpoint only if the count is unchanged. No other client runs in between.

use redis::{RedisResult, Value};

use super::{commands::CommandBuffer, connection::Connection};

/// The number of commands that the two scripts run when they store a checkpoint.
pub const SCRIPT_COMMAND_COUNT: u64 = 7;
/// The number of commands that `PROBE_SCRIPT` runs.
const PROBE_COMMAND_COUNT: u64 = 2;

const PROBE_SCRIPT: &str = "\
redis.call('HDEL', KEYS[1], 'errors')
return string.match(redis.call('INFO', 'stats'), 'total_error_replies:(%d+)')";

/// In both scripts, the `HDEL` makes Redis allow the `HSET` at `maxmemory`.
const BEGIN_SCRIPT: &str = "\
local count = string.match(redis.call('INFO', 'stats'), 'total_error_replies:(%d+)')
redis.call('HDEL', KEYS[1], 'errors')
redis.call('HSET', KEYS[1], 'errors', count)";

const END_SCRIPT: &str = "\
local count = string.match(redis.call('INFO', 'stats'), 'total_error_replies:(%d+)')
local initial_count = redis.call('HGET', KEYS[1], 'errors')
redis.call('HDEL', KEYS[1], 'errors')
if count ~= initial_count then return 0 end
redis.call('HSET', KEYS[1], unpack(ARGV))
return 1";

/// Returns whether the server can run the scripts. Some proxies do not allow `INFO` in a script.
pub fn probe_support(connection: &mut Connection, checkpoint_key: &str) -> RedisResult<bool> {
    let mut probe = CommandBuffer::default();
    encode_script_call(&mut probe, PROBE_SCRIPT, checkpoint_key, 0);
    let reply = connection.send_pipeline(&probe.bytes, probe.count)?.remove(0);
    connection.record_script_commands(PROBE_COMMAND_COUNT);
    match reply.extract_error() {
        Ok(error_count) => Ok(error_count != Value::Nil),
        Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Encodes the first command of a guarded transaction.
pub fn encode_begin(commands: &mut CommandBuffer, checkpoint_key: &str) {
    encode_script_call(commands, BEGIN_SCRIPT, checkpoint_key, 0);
}

/// Encodes the start of the last command of a guarded transaction. The caller appends `argument_count` field names and
/// values of the checkpoint. The command returns 1 if it has stored them.
pub fn encode_end(commands: &mut CommandBuffer, checkpoint_key: &str, argument_count: usize) {
    encode_script_call(commands, END_SCRIPT, checkpoint_key, argument_count);
}

fn encode_script_call(commands: &mut CommandBuffer, script: &str, key: &str, argument_count: usize) {
    commands
        .begin_command("EVAL", 3 + argument_count)
        .push_argument(script.as_bytes())
        .push_argument(b"1")
        .push_argument(key.as_bytes());
}
