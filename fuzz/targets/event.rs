//! Fuzzes the binlog event parser. The first input byte is the event type, and the remaining bytes are the body.

#![no_main]

use replicate::internal::source::mysql::binlog::event;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&event_type, body)) = input.split_first() {
        _ = event::parse_event(event_type, 1, true, body);
        _ = event::decompress_rows_event(event_type, body);
    }
});
