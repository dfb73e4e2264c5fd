//! `ledger`.

use crate::{
    console::{Console, Exit, write_out},
    show::ledger as show,
};
use gridlore_model::text::inert;
use gridlore_scheduler::ledger::{Entry, Receipt};
use gridlore_service::{
    Client, Context, Folder, Result,
    api::{GetAccounts, ListReceipts, Receipts},
    json::{self, instant},
};
use std::{io::Write, path::Path, time::SystemTime};

const COLUMNS: &str = "at,job,attempt,user,home,provider,seconds,cores,gpus,memory,rate,cost,state,dispute,provider_signature,home_signature\n";

fn row((at, Entry { bill, verdict, .. }): (SystemTime, Entry)) -> [String; 16] {
    let Receipt { attempt, user, provider, time, cores, gpus, memory, rate, cost } = bill.receipt;
    let hex = |signature: &[[u8; 32]; 2]| hex::encode(signature.as_flattened());
    [
        instant(at),
        attempt.job.to_string(),
        attempt.number.to_string(),
        user.to_string(),
        attempt.job.home.to_string(),
        provider.to_string(),
        format!("{:.3}", time.as_secs_f64()),
        cores.to_string(),
        gpus.to_string(),
        memory.to_string(),
        rate.number().to_string(),
        cost.number().to_string(),
        if verdict.is_ok() { "signed" } else { "disputed" }.into(),
        verdict.clone().err().unwrap_or_default(),
        hex(&bill.signature),
        verdict.as_ref().map(hex).unwrap_or_default(),
    ]
    .map(|text| inert(&text))
}

/// Returns how many receipts there are.
fn export(
    client: &mut Client,
    write: &mut dyn FnMut(&[u8]) -> std::io::Result<()>,
) -> Result<usize> {
    let (mut after, mut count) = (Some(String::new()), 0);
    while let Some(key) = after {
        let Receipts { entries, next } = client.call(ListReceipts { after: key.clone() })?;
        let mut page =
            csv::Writer::from_writer(Vec::from(if key.is_empty() { COLUMNS } else { "" }));
        (after, count) = (next, count + entries.len());
        entries
            .into_iter()
            .try_for_each(|entry| page.write_record(row(entry)))
            .doing("write the CSV")?;
        write(&page.into_inner().doing("write the CSV")?).doing("write the CSV")?;
    }
    Ok(count)
}

pub fn run(console: &Console, folder: &Folder, csv: Option<&Path>) -> Result<Exit> {
    let mut client = Client::new(folder);
    let accounts = client.call(GetAccounts)?;
    match csv {
        None => console.result(|| json::ledger(&accounts), || show::tables(&accounts)),
        Some(path) if path == "-" && console.json => {
            return Err(gridlore_service::Error::bad_input("with --json, --csv needs a file"));
        }
        Some(path) if path == "-" => {
            _ = export(&mut client, &mut |bytes| {
                write_out(bytes);
                Ok(())
            })?
        }
        Some(path) => {
            let mut file = super::create(Some(path))?;
            let count = export(&mut client, &mut |bytes| {
                file.iter_mut().try_for_each(|file| file.write_all(bytes))
            })?;
            console.result(
                || serde_json::json!({ "receipts": count }),
                || format!("Wrote {}.", gridlore_model::text::counted(count, "receipt")),
            );
        }
    }
    Ok(Exit::SUCCESS)
}
