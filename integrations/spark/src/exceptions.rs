//! Errors and panics become `java.io.IOException`.

use std::any::Any;

use blockyard::BoxError;
use jni::errors::ErrorPolicy;
use jni::strings::JNIString;
use jni::{Env, EnvUnowned, jni_str};

use crate::Result;

/// Runs the body of a native method. If it fails, Java gets an exception and ignores the result.
pub fn guarded<'local, T: Default>(
    mut env: EnvUnowned<'local>,
    body: impl FnOnce(&mut Env<'local>) -> Result<T>,
) -> T {
    env.with_env(body).resolve::<ThrowIoException>()
}

struct ThrowIoException;

impl<T: Default> ErrorPolicy<T, BoxError> for ThrowIoException {
    type Captures<'local: 'call, 'call> = ();

    fn on_error<'local: 'call, 'call>(
        env: &mut Env<'local>,
        (): &mut Self::Captures<'local, 'call>,
        error: BoxError,
    ) -> jni::errors::Result<T> {
        throw(env, format!("blockyard: {error}"))
    }

    fn on_panic<'local: 'call, 'call>(
        env: &mut Env<'local>,
        (): &mut Self::Captures<'local, 'call>,
        payload: Box<dyn Any + Send>,
    ) -> jni::errors::Result<T> {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or_else(|| payload.downcast_ref().copied());
        throw(env, format!("blockyard panicked: {}", message.unwrap_or("no message")))
    }
}

fn throw<T: Default>(env: &mut Env, message: String) -> jni::errors::Result<T> {
    // One that is pending, such as an OutOfMemoryError, is the better report.
    if !env.exception_check() {
        // This is always an error, and always leaves some exception pending.
        let _ = env.throw_new(jni_str!("java/io/IOException"), JNIString::new(message));
    }
    Ok(T::default())
}
