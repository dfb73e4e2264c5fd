//! Reading `site.toml`, and changing it while its comments stay.

use super::Settings;
use crate::{Context, Error, Folder, Result};
use gridlore_formats::{Problem, Source};
use toml_edit::{DocumentMut, Item};

const TEMPLATE: &str = include_str!("template.toml");

fn text(folder: &Folder) -> Result<String> {
    let path = folder.settings_file();
    match std::fs::read(&path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(TEMPLATE.into()),
        bytes => Ok(Source::new(
            &path.to_string_lossy(),
            bytes.doing(format_args!("read {}", path.display()))?,
        )
        .text()?
        .into_owned()),
    }
}

/// Lays the settings in `overrides` over those in `base`, whose comments stay. Both are TOML.
pub fn merged(base: &str, overrides: &str) -> Result<String> {
    let mut document: DocumentMut = base.parse().map_err(Error::bad_input)?;
    let overrides: DocumentMut = overrides.parse().map_err(Error::bad_input)?;
    for (section, item) in overrides.iter() {
        for (key, value) in item.as_table_like().into_iter().flat_map(|table| table.iter()) {
            document.entry(section).or_insert(Item::Table(Default::default()))[key] = value.clone();
        }
    }
    Ok(document.to_string())
}

/// Lays `overrides` over the site's settings.
pub fn change(folder: &Folder, overrides: &str) -> Result<Settings> {
    let (file, current) = (folder.settings_file(), text(folder)?);
    Settings::parse(&file.to_string_lossy(), &current)?;
    let changed = merged(&current, overrides)?;
    let settings = Settings::parse(&file.to_string_lossy(), &changed)?;
    folder.write(&file, changed.as_bytes()).map(|()| settings)
}

/// One setting, as TOML for [`change`].
pub fn one(section: &str, key: &str, value: impl Into<toml::Value>) -> String {
    format!("{section}.{key} = {}\n", value.into())
}

impl Settings {
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        toml::from_str(text).map_err(|error: toml::de::Error| {
            let line =
                error.span().map_or(0, |span| text[..span.start].matches('\n').count() as u32 + 1);
            Problem::new(file, line, error.message()).into()
        })
    }

    pub fn read(folder: &Folder) -> Result<Self> {
        Self::parse(&folder.settings_file().to_string_lossy(), &text(folder)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_setting_is_named_with_its_line() {
        for (text, said) in [
            ("[jobs]\nguest = []", "site.toml:2: unknown field `guest`"),
            ("\n[discovery]\ncache = 512", "site.toml:3: `512` has no unit"),
            ("[network]\nadvertise = [\"host\"]", "site.toml:2: \"host\" is not HOST:PORT"),
            ("version = 2", "site.toml:1: this gridlore reads settings of version 1"),
        ] {
            let message = Settings::parse("site.toml", text).unwrap_err().message;
            assert!(message.starts_with(said), "{message}");
        }
    }

    #[test]
    fn a_change_keeps_the_comments_and_the_other_settings() {
        let site = tempfile::tempdir().unwrap();
        let folder = Folder::new(site.path());
        change(&folder, "[discovery]\nreplicas = 3").unwrap();
        let settings = change(&folder, &one("jobs", "guests", vec!["a\"b@lyon"])).unwrap();
        assert_eq!(
            (settings.discovery.replicas, settings.jobs.guests[0].to_string()),
            (Some(3), "a\"b@lyon".into())
        );
        assert!(text(&folder).unwrap().contains("# Whose jobs run here"));
    }
}
