//! What each site of a testnet starts with.

use crate::MAX_SITES;
use gridlore_formats::Source;
use gridlore_model::SiteName;
use gridlore_service::{Error, Result, settings::Settings};
use std::{collections::BTreeMap, fs, path::Path};

/// What a site starts with.
#[derive(Clone)]
pub struct Plan {
    pub name: SiteName,
    /// TOML, laid over the testnet's settings.
    pub settings: String,
    pub sources: Vec<Source>,
}

impl Plan {
    pub fn empty(name: SiteName) -> Self {
        Self { name, settings: String::new(), sources: Vec::new() }
    }

    /// The descriptions under a folder, and its `site.toml`.
    pub fn read(name: SiteName, folder: &Path) -> Result<Self> {
        let file = folder.join("site.toml");
        let settings = Source::new(&file.to_string_lossy(), fs::read(&file).unwrap_or_default());
        Settings::parse(&settings.name, &settings.text()?)?;
        Ok(Self {
            name,
            settings: settings.text()?.into(),
            sources: gridlore_formats::collect(&[folder])?,
        })
    }

    /// One for each sub-folder of `folder`, and then empty ones up to `total`.
    pub fn read_all(folder: Option<&Path>, total: usize) -> Result<Vec<Self>> {
        let mut plans: BTreeMap<SiteName, Self> = BTreeMap::new();
        let unreadable =
            |folder: &Path, cause| Error::bad_input(format!("{}: {cause}", folder.display()));
        for entry in folder
            .map(|folder| {
                fs::read_dir(folder).map_err(|cause| unreadable(folder, cause.to_string()))
            })
            .transpose()?
            .into_iter()
            .flatten()
            .flatten()
        {
            let name = entry.file_name().to_string_lossy().into_owned();
            if entry.path().is_dir() && !name.starts_with('.') {
                let name: SiteName =
                    name.parse().map_err(|cause| unreadable(&entry.path(), format!("{cause}")))?;
                if plans.insert(name.clone(), Self::read(name, &entry.path())?).is_some() {
                    return Err(unreadable(
                        &entry.path(),
                        "another folder has this name, letter case aside".into(),
                    ));
                }
            }
        }
        let width = total.to_string().len();
        for name in (1..=total.min(MAX_SITES + 1))
            .filter_map(|number| format!("peer{number:0width$}").parse::<SiteName>().ok())
        {
            if plans.len() < total {
                plans.entry(name.clone()).or_insert(Self::empty(name));
            }
        }
        if plans.len() > MAX_SITES {
            return Err(Error::bad_input(format!("a testnet has at most {MAX_SITES} sites")));
        }
        Ok(plans.into_values().collect())
    }
}
