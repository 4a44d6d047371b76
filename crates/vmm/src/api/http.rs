//! Requests and responses, to and from bytes.

use serde_json::Value;
use vmm_error::{Error, Kind};

/// The most bytes in a request's head and body together.
pub const MAX_REQUEST: usize = 64 << 10;
const MAX_HEADERS: usize = 64;

pub struct Request {
    pub method: String,
    /// The path, without its query.
    pub path: String,
    pub body: Vec<u8>,
    /// The client expects the connection to end after the response.
    pub is_last: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok = 200,
    NoContent = 204,
    BadRequest = 400,
    NotFound = 404,
    MethodNotAllowed = 405,
    RequestTimeout = 408,
    Conflict = 409,
    LengthRequired = 411,
    ContentTooLarge = 413,
    InternalServerError = 500,
}

#[derive(Debug)]
pub struct Response {
    pub status: Status,
    content_type: &'static str,
    body: String,
}

impl Response {
    pub fn text(content_type: &'static str, body: String) -> Self {
        Self { status: Status::Ok, content_type, body }
    }

    /// A list of messages, as in Cloud Hypervisor: the cause, and then any next step.
    pub fn failure(status: Status, cause: String, remedy: Option<&str>) -> Self {
        let messages = [cause].into_iter().chain(remedy.map(|step| format!("try: {step}")));
        Self { status, ..Value::from_iter(messages).into() }
    }

    pub fn refusal(status: Status, cause: impl Into<String>, remedy: &str) -> Self {
        Self::failure(status, cause.into(), Some(remedy))
    }

    pub fn encode(&self) -> Vec<u8> {
        let Self { status, content_type, body } = self;
        let head = match status {
            Status::NoContent => String::new(),
            _ => format!("Content-Type: {content_type}\r\nContent-Length: {}\r\n", body.len()),
        };
        // The reason phrase is optional, and the space before it is not.
        format!("HTTP/1.1 {} \r\n{head}\r\n{body}", *status as u16).into()
    }
}

impl From<()> for Response {
    fn from((): ()) -> Self {
        Self { status: Status::NoContent, content_type: "", body: String::new() }
    }
}

impl From<Value> for Response {
    fn from(value: Value) -> Self {
        Self::text("application/json", format!("{value}\n"))
    }
}

impl From<&Error> for Response {
    fn from(error: &Error) -> Self {
        let (status, cause) = match error.kind() {
            Kind::Failure => (Status::InternalServerError, error.to_string()),
            Kind::Invalid(field) => (Status::BadRequest, format!("{field}: {error}")),
            Kind::NoVm => (Status::NotFound, error.to_string()),
            Kind::WrongState => (Status::MethodNotAllowed, error.to_string()),
            Kind::Conflict => (Status::Conflict, error.to_string()),
        };
        Self::failure(status, cause, error.remedy())
    }
}

impl Request {
    /// Takes the first request out of the bytes, if all of it is there.
    pub fn take_from(bytes: &mut Vec<u8>) -> Result<Option<Self>, Response> {
        let too_large = || {
            Response::refusal(
                Status::ContentTooLarge,
                "the request is too large",
                &format!("at most {MAX_REQUEST} bytes"),
            )
        };
        let garbled =
            |cause: String| Response::refusal(Status::BadRequest, cause, "curl --unix-socket");

        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        let head_size = match head
            .parse(bytes)
            .map_err(|error| garbled(format!("this is not HTTP: {error}")))?
        {
            httparse::Status::Complete(size) => size,
            httparse::Status::Partial if bytes.len() > MAX_REQUEST => return Err(too_large()),
            httparse::Status::Partial => return Ok(None),
        };
        let header = |name: &str| {
            let header =
                head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
            Some(String::from_utf8_lossy(header.value))
        };
        if header("Transfer-Encoding").is_some() {
            return Err(Response::refusal(
                Status::LengthRequired,
                "the body has no length",
                "send Content-Length",
            ));
        }
        let body_size = header("Content-Length").map_or(Ok(0), |size| size.trim().parse::<usize>());
        let size = head_size.saturating_add(
            body_size.map_err(|error| garbled(format!("Content-Length: {error}")))?,
        );
        if size > MAX_REQUEST {
            return Err(too_large());
        }
        let Some(body) = bytes.get(head_size..size) else { return Ok(None) };

        let request = Self {
            method: head.method.unwrap_or_default().into(),
            path: head.path.and_then(|path| path.split('?').next()).unwrap_or_default().into(),
            body: body.into(),
            is_last: head.version == Some(0)
                || header("Connection").is_some_and(|wish| wish.eq_ignore_ascii_case("close")),
        };
        bytes.drain(..size);
        Ok(Some(request))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_come_out_whole_however_their_bytes_are_split() {
        let stream = b"PUT /a?x HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}GET /b HTTP/1.0\r\n\r\n";
        let (mut pending, mut seen) = (Vec::new(), Vec::new());
        for &byte in stream {
            pending.push(byte);
            let request = Request::take_from(&mut pending).unwrap();
            seen.extend(request.map(|request| (request.path, request.body.len(), request.is_last)));
        }
        assert_eq!(seen, [("/a".to_owned(), 2, false), ("/b".to_owned(), 0, true)]);
    }

    #[test]
    fn large_request_is_refused_before_its_body_has_come() {
        let endless_header = format!("GET / HTTP/1.1\r\nx: {}", "x".repeat(MAX_REQUEST));
        for (text, status) in [
            (
                "PUT / HTTP/1.1\r\nContent-Length: 18446744073709551615\r\n\r\n",
                Status::ContentTooLarge,
            ),
            (&endless_header, Status::ContentTooLarge),
            ("PUT / HTTP/1.1\r\nContent-Length: -1\r\n\r\n", Status::BadRequest),
            ("PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", Status::LengthRequired),
            ("\x16\x03\x01", Status::BadRequest),
        ] {
            assert_eq!(Request::take_from(&mut text.into()).err().unwrap().status, status);
        }
    }
}
