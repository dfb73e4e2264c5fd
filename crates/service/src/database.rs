//! Durable state, in redb. Every value starts with the version of its format.

use crate::{Context, Result};
use gridlore_model::codec;
use redb::{ReadableDatabase, ReadableTable, TableDefinition, TableError};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    fs::File,
    marker::PhantomData,
    ops::Bound::{self, Excluded, Included, Unbounded},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

const FORMAT: u8 = 1;
const CACHE_BYTES: usize = 1 << 20;

/// Values of one type, by name.
pub struct Table<T>(&'static str, PhantomData<fn() -> T>);

impl<T> Table<T> {
    pub const fn new(name: &'static str) -> Self {
        Self(name, PhantomData)
    }
}

fn definition(name: &'static str) -> TableDefinition<'static, &'static str, &'static [u8]> {
    TableDefinition::new(name)
}

/// A number as a key, which sorts as the numbers do.
pub fn key(number: u64) -> String {
    format!("{number:012}")
}

/// Changes that are saved all together or not at all.
#[derive(Clone, Default)]
pub struct Batch(Vec<(&'static str, String, Option<Vec<u8>>)>);

impl Batch {
    /// `None` removes the value.
    pub fn set<T: Serialize>(
        &mut self,
        table: &Table<T>,
        key: impl ToString,
        value: Option<&T>,
    ) -> &mut Self {
        self.0.push((table.0, key.to_string(), value.map(|value| codec::encode(FORMAT, value))));
        self
    }
}

pub struct Database {
    inner: redb::Database,
    path: PathBuf,
}

impl Database {
    pub fn open(path: &Path) -> Result<Self> {
        let action = format!("open {}", path.display());
        File::options().append(true).create(true).mode(0o600).open(path).doing(&action)?;
        Ok(Self {
            inner: redb::Builder::new().set_cache_size(CACHE_BYTES).create(path).doing(action)?,
            path: path.into(),
        })
    }

    pub fn get<T: DeserializeOwned>(&self, table: &Table<T>, key: &str) -> Result<Option<T>> {
        Ok(self.read(table, (Included(key), Included(key)), 1)?.pop().map(|(_, value)| value))
    }

    /// In the order of their keys.
    pub fn all<T: DeserializeOwned>(&self, table: &Table<T>) -> Result<Vec<(String, T)>> {
        self.read(table, (Unbounded, Unbounded), usize::MAX)
    }

    pub fn page<T: DeserializeOwned>(
        &self,
        table: &Table<T>,
        after: &str,
        most: usize,
    ) -> Result<Vec<(String, T)>> {
        self.read(table, (Excluded(after), Unbounded), most)
    }

    fn read<T: DeserializeOwned>(
        &self,
        table: &Table<T>,
        keys: (Bound<&str>, Bound<&str>),
        most: usize,
    ) -> Result<Vec<(String, T)>> {
        let read = || -> Result<_, Box<dyn std::error::Error>> {
            let table = match self.inner.begin_read()?.open_table(definition(table.0)) {
                Err(TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
                table => table?,
            };
            table
                .range(keys)?
                .take(most)
                .map(|row| {
                    row.map_err(Into::into).and_then(|(key, value)| {
                        Ok((key.value().into(), codec::decode(FORMAT, value.value())?))
                    })
                })
                .collect()
        };
        read().doing(format_args!("read {}", self.path.display()))
    }

    /// Returns once the batch is on disk.
    pub fn commit(&self, batch: &Batch) -> Result<()> {
        if batch.0.is_empty() {
            return Ok(());
        }
        let write = || -> Result<(), redb::Error> {
            let transaction = self.inner.begin_write()?;
            for changes in batch.0.chunk_by(|a, b| a.0 == b.0) {
                let mut table = transaction.open_table(definition(changes[0].0))?;
                for (_, key, value) in changes {
                    match value {
                        Some(value) => table.insert(key.as_str(), &value[..])?,
                        None => table.remove(key.as_str())?,
                    };
                }
            }
            Ok(transaction.commit()?)
        };
        write().doing(format_args!("write {}", self.path.display()))
    }
}
