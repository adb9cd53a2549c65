//! A response's body that cannot stall for ever.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::Response;
use hyper::body::{Body as HttpBody, Bytes, Frame};
use kube::client::Body;
use tokio::time::{Instant, Sleep, sleep_until};
use tower::BoxError;

pub(super) struct Limited {
    body: Body,
    timer: Pin<Box<Sleep>>,
    /// Set for a stream: each frame then starts the timer again, and running out is an ordinary end.
    silence: Option<Duration>,
}

impl Limited {
    /// Fails unless all of it has come by `deadline`.
    pub(super) fn until(response: Response<Body>, deadline: Instant) -> Response<Self> {
        response.map(|body| Self { body, timer: Box::pin(sleep_until(deadline)), silence: None })
    }

    /// Ends when nothing has come for `silence`.
    pub(super) fn until_idle_for(response: Response<Body>, silence: Duration) -> Response<Self> {
        Self::until(response, Instant::now() + silence).map(|body| Self { silence: Some(silence), ..body })
    }
}

impl HttpBody for Limited {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(context) {
            if let Some(silence) = self.silence {
                self.timer.as_mut().reset(Instant::now() + silence);
            }
            return Poll::Ready(frame.map(|frame| frame.map_err(BoxError::from)));
        }
        ready!(self.timer.as_mut().poll(context));
        Poll::Ready(self.silence.is_none().then(|| Err("its answer did not end in time".into())))
    }
}
