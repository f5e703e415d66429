//! The exported methods, and all of this crate's `unsafe`.
//!
//! SAFETY, for each exported name: it has the prefix of a class of ours, so it collides with no
//! other symbol, and its parameters are those that `Native.java` declares.

#![allow(unsafe_code)]

use std::ptr;

use blockyard::{Config, IoMode};
use bytes::Bytes;
use jni::objects::{JByteBuffer, JClass, JLongArray, JObjectArray, JString};
use jni::sys::{jboolean, jint, jlong};
use jni::{Env, EnvUnowned};

use crate::Result;
use crate::exceptions::guarded;
use crate::handles::{Handle, Handles};
use crate::store::Store;

/// A JVM in local mode starts one for each of its Spark contexts.
static STORES: Handles<Store> = Handles::new("the store has stopped");

/// The bytes that Java is reading in place. They outlive their output's removal, and their store.
static PINS: Handles<Bytes> = Handles::new("the bytes are no longer pinned");

#[unsafe(export_name = "Java_blockyard_spark_Native_open")]
extern "system" fn open<'local>(
    env: EnvUnowned<'local>,
    _: JClass,
    dirs: JObjectArray<'local, JString<'local>>,
    shards: jint,
    memory: jlong,
    io: JString,
    direct_io: jboolean,
) -> Handle {
    guarded(env, |env| {
        let io = match io.try_to_string(env)?.as_str() {
            "auto" => IoMode::Auto,
            "uring" => IoMode::Uring,
            "blocking" => IoMode::Blocking,
            other => return Err(format!("there is no back end called {other:?}").into()),
        };
        let mut config =
            Config::new().scratch().shards(shards.try_into()?).io(io).direct_io(direct_io);
        for index in 0..dirs.len(env)? {
            let dir = dirs.get_element(env, index)?;
            config = config.dir(dir.try_to_string(env)?);
            env.delete_local_ref(dir);
        }
        Ok(STORES.insert(Store::open(config, memory.try_into()?)?))
    })
}

#[unsafe(export_name = "Java_blockyard_spark_Native_stop")]
extern "system" fn stop(env: EnvUnowned, _: JClass, store: Handle) {
    guarded(env, |_| STORES.remove(store)?.stop())
}

#[unsafe(export_name = "Java_blockyard_spark_Native_describe")]
extern "system" fn describe<'local>(
    env: EnvUnowned<'local>,
    _: JClass,
    store: Handle,
) -> JString<'local> {
    guarded(env, |env| Ok(env.new_string(STORES.get(store)?.describe()?)?))
}

#[unsafe(export_name = "Java_blockyard_spark_Native_stats")]
extern "system" fn stats<'local>(
    env: EnvUnowned<'local>,
    _: JClass,
    store: Handle,
) -> JString<'local> {
    guarded(env, |env| Ok(env.new_string(STORES.get(store)?.stats()?)?))
}

#[unsafe(export_name = "Java_blockyard_spark_Native_begin")]
extern "system" fn begin(
    env: EnvUnowned,
    _: JClass,
    store: Handle,
    shuffle: jint,
    map: jlong,
    partitions: jint,
) -> Handle {
    guarded(env, |_| {
        STORES.get(store)?.begin(shuffle.try_into()?, map.try_into()?, partitions.try_into()?)
    })
}

#[unsafe(export_name = "Java_blockyard_spark_Native_write")]
extern "system" fn write(
    env: EnvUnowned,
    _: JClass,
    store: Handle,
    writer: Handle,
    partition: jint,
    buffer: JByteBuffer,
    start: jint,
    end: jint,
) {
    guarded(env, |env| {
        // SAFETY: the bytes lie in the buffer, which the JVM keeps alive and in place while this
        // call has a reference to it. Its owner in Java is locked, so no other thread writes to it.
        let bytes = unsafe { &*first_bytes(env, &buffer, end)? };
        let bytes = bytes.get(usize::try_from(start)?..).ok_or("the start is past the end")?;
        STORES.get(store)?.write(writer, partition.try_into()?, bytes)
    })
}

#[unsafe(export_name = "Java_blockyard_spark_Native_commit")]
extern "system" fn commit(env: EnvUnowned, _: JClass, store: Handle, writer: Handle) -> Handle {
    guarded(env, |_| STORES.get(store)?.commit(writer))
}

#[unsafe(export_name = "Java_blockyard_spark_Native_adopt")]
extern "system" fn adopt(
    env: EnvUnowned,
    _: JClass,
    store: Handle,
    shuffle: jint,
    map: jlong,
    file: JString,
    lengths: JLongArray,
) -> Handle {
    guarded(env, |env| {
        let mut signed = vec![0; lengths.len(env)?];
        lengths.get_region(env, 0, &mut signed)?;
        let lengths: Vec<_> = signed.into_iter().map(i64::cast_unsigned).collect();
        let file = file.try_to_string(env)?;
        STORES.get(store)?.adopt(shuffle.try_into()?, map.try_into()?, &file, &lengths)
    })
}

#[unsafe(export_name = "Java_blockyard_spark_Native_abort")]
extern "system" fn abort(env: EnvUnowned, _: JClass, store: Handle, writer: Handle) {
    guarded(env, |_| {
        // A store that has stopped took its writers with it.
        if let Ok(store) = STORES.get(store) {
            store.abort(writer);
        }
        Ok(())
    })
}

#[unsafe(export_name = "Java_blockyard_spark_Native_lengths")]
extern "system" fn lengths<'local>(
    env: EnvUnowned<'local>,
    _: JClass,
    store: Handle,
    output: Handle,
) -> JLongArray<'local> {
    guarded(env, |env| {
        let lengths = STORES.get(store)?.lengths(output)?;
        let array = JLongArray::new(env, lengths.len())?;
        array.set_region(env, 0, &lengths)?;
        Ok(array)
    })
}

#[unsafe(export_name = "Java_blockyard_spark_Native_offset")]
extern "system" fn offset(
    env: EnvUnowned,
    _: JClass,
    store: Handle,
    output: Handle,
    partition: jint,
) -> jlong {
    guarded(env, |_| Ok(STORES.get(store)?.offset(output, partition.try_into()?)?.try_into()?))
}

#[unsafe(export_name = "Java_blockyard_spark_Native_pin")]
extern "system" fn pin(
    env: EnvUnowned,
    _: JClass,
    store: Handle,
    output: Handle,
    start: jlong,
    end: jlong,
) -> Handle {
    guarded(env, |_| {
        Ok(PINS.insert(STORES.get(store)?.read(output, start.try_into()?..end.try_into()?)?))
    })
}

#[unsafe(export_name = "Java_blockyard_spark_Native_view")]
extern "system" fn view<'local>(
    env: EnvUnowned<'local>,
    _: JClass,
    pin: Handle,
) -> JByteBuffer<'local> {
    guarded(env, |env| {
        let bytes = PINS.get(pin)?;
        // SAFETY: the bytes stay in place until `unpin`. `Cursor.java` alone calls these two. It makes
        // the buffer read-only, uses it only under its lock, and forgets it before it unpins.
        Ok(unsafe { env.new_direct_byte_buffer(bytes.as_ptr().cast_mut(), bytes.len()) }?)
    })
}

#[unsafe(export_name = "Java_blockyard_spark_Native_unpin")]
extern "system" fn unpin(env: EnvUnowned, _: JClass, pin: Handle) {
    guarded(env, |_| {
        drop(PINS.remove(pin));
        Ok(())
    })
}

#[unsafe(export_name = "Java_blockyard_spark_Native_remove")]
extern "system" fn remove(env: EnvUnowned, _: JClass, store: Handle, output: Handle) {
    guarded(env, |_| STORES.get(store)?.remove(output))
}

/// No input is known to cause a panic, so the tests need this to see what one does.
#[cfg(debug_assertions)]
#[unsafe(export_name = "Java_blockyard_spark_StoreChecks_panic")]
extern "system" fn panic(env: EnvUnowned, _: JClass) {
    guarded(env, |_| panic!("as the test asked"))
}

/// The start of a direct buffer. Any other kind of buffer, or a shorter one, is an error.
fn first_bytes(env: &Env, buffer: &JByteBuffer, length: jint) -> Result<*const [u8]> {
    let address = env.get_direct_buffer_address(buffer).map_err(|_| "not a direct buffer")?;
    let capacity = env.get_direct_buffer_capacity(buffer)?;
    match usize::try_from(length) {
        Ok(length) if length <= capacity => Ok(ptr::slice_from_raw_parts(address, length)),
        _ => Err(format!("{length} bytes do not fit in a buffer of {capacity}").into()),
    }
}
