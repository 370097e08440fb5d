//! A proxy that imitates ProxySQL: it sends its own version and connection id, and can fail queries with any error.

use std::sync::{Arc, Mutex};

use tokio::{
    io::{self, AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_util::task::AbortOnDropHandle;

const HEADER_BYTES: usize = 4;
const PROXY_VERSION: &[u8] = b"5.5.30";
const PROXY_CONNECTION_ID: u32 = 4_000_000_000;

/// The text that selects the queries to fail, and their error code.
type FailureRule = Arc<Mutex<Option<(&'static str, u16)>>>;

pub struct SqlProxy {
    pub port: u16,
    failure_rule: FailureRule,
    _listener_task: AbortOnDropHandle<()>,
}

impl SqlProxy {
    pub async fn start(server_port: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let failure_rule = FailureRule::default();
        let shared_rule = failure_rule.clone();
        let listener_task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(serve_client(client, server_port, shared_rule.clone()));
            }
        });
        Self { port, failure_rule, _listener_task: AbortOnDropHandle::new(listener_task) }
    }

    /// Answers every request that contains `text` with the error `code`.
    pub fn fail_queries(&self, text: &'static str, code: u16) {
        *self.failure_rule.lock().unwrap() = Some((text, code));
    }

    pub fn clear_failures(&self) {
        *self.failure_rule.lock().unwrap() = None;
    }
}

async fn serve_client(mut client: TcpStream, server_port: u16, failure_rule: FailureRule) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", server_port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let greeting = read_packet(&mut server).await?;
    client.write_all(&rewrite_greeting(&greeting[HEADER_BYTES..])).await?;

    let (mut client_reader, mut client_writer) = client.split();
    let (mut server_reader, mut server_writer) = server.split();
    let forward_requests = async {
        loop {
            let request = read_packet(&mut client_reader).await?;
            let rule = *failure_rule.lock().unwrap();
            match rule {
                Some((text, code)) if memchr::memmem::find(&request, text.as_bytes()).is_some() => {
                    return io::Result::Ok(code);
                }
                _ => server_writer.write_all(&request).await?,
            }
        }
    };
    let code = tokio::select! {
        code = forward_requests => code?,
        result = io::copy(&mut server_reader, &mut client_writer) => return result.map(drop),
    };
    let error = [&[0xFF][..], &code.to_le_bytes(), b"#HY000injected failure"].concat();
    client_writer.write_all(&build_packet(1, &error)).await?;
    // The session stays usable, as it does after a real error.
    io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}

/// A greeting starts with the protocol version, the null-terminated server version and the connection id.
fn rewrite_greeting(payload: &[u8]) -> Vec<u8> {
    let version_end = memchr::memchr(0, payload).unwrap();
    let remainder = &payload[version_end + 1 + size_of::<u32>()..];
    build_packet(0, &[&payload[..1], PROXY_VERSION, &[0], &PROXY_CONNECTION_ID.to_le_bytes(), remainder].concat())
}

fn build_packet(sequence: u8, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_le_bytes()[..3], &[sequence], payload].concat()
}

async fn read_packet(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut packet = vec![0; HEADER_BYTES];
    reader.read_exact(&mut packet).await?;
    let payload_length = u32::from_le_bytes([packet[0], packet[1], packet[2], 0]);
    packet.resize(HEADER_BYTES + payload_length as usize, 0);
    reader.read_exact(&mut packet[HEADER_BYTES..]).await?;
    Ok(packet)
}
