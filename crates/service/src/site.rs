//! A site's durable state, open for changes. Its peer has it, or else one command at a time.

use crate::{
    Context, Error, Folder, Result,
    api::{Call, Request, SetGuests},
    database::{Batch, Database, Table},
    folder::Identity,
    settings::{self, Settings},
};
use gridlore_discovery::Lasting;
use gridlore_executor::pid_lock;
use gridlore_formats::Source;
use gridlore_model::{SiteName, codec, policy::Guests};
use gridlore_trust::{Contact, Decree, Member, Roster};
use serde_bytes::ByteBuf;
use std::fs::File;

pub const SOURCES: Table<Source> = Table::new("sources");
/// The other sites' ontologies that the knowledge base was last derived with.
pub const IMPORTS: Table<ByteBuf> = Table::new("imports");
pub const MEMBERS: Table<Member> = Table::new("members");
pub const DECREES: Table<Decree> = Table::new("decrees");
/// What is held for other sites beyond their leases.
pub const LASTING: Table<Lasting> = Table::new("lasting");
pub const NUMBERS: Table<u64> = Table::new("numbers");

pub struct Site {
    pub folder: Folder,
    pub identity: Identity,
    pub database: Database,
    _lock: File,
}

impl Site {
    /// `None` while another process has it open.
    pub fn open(folder: &Folder) -> Result<Option<Self>> {
        Self::open_as(folder, folder.identity()?)
    }

    pub fn open_as(folder: &Folder, identity: Identity) -> Result<Option<Self>> {
        let Some(lock) = pid_lock::acquire(&folder.lock_file())
            .doing(format_args!("lock {}", folder.lock_file().display()))?
        else {
            return Ok(None);
        };
        let database = Database::open(&folder.path().join("state.redb"))?;
        Ok(Some(Self { folder: folder.clone(), identity, database, _lock: lock }))
    }

    pub fn name(&self) -> &SiteName {
        self.identity.certificate.name()
    }

    pub fn number(&self, name: &str) -> Result<Option<u64>> {
        self.database.get(&NUMBERS, name)
    }

    pub fn set_number(&self, name: &str, value: u64) -> Result<()> {
        self.database.commit(Batch::default().set(&NUMBERS, name, Some(&value)))
    }

    pub fn roster(&self) -> Result<Roster> {
        let mut roster = Roster::new(self.identity.federation);
        for (_, decree) in self.database.all(&DECREES)? {
            roster.enact(decree.into()).doing("take a decree from the saved roster")?;
        }
        for (name, member) in self.database.all(&MEMBERS)? {
            roster.learn(member).doing(format_args!("take {name} from the saved roster"))?;
        }
        Ok(roster)
    }

    /// Saves how `roster` differs from `saved`.
    pub fn save_roster(&self, roster: &Roster, saved: &Roster) -> Result<()> {
        let mut batch = Batch::default();
        for member in roster.members().filter(|member| saved.get(member.name()) != Some(member)) {
            batch.set(&MEMBERS, member.name(), Some(member));
        }
        for member in saved.members().filter(|member| roster.get(member.name()).is_none()) {
            batch.set(&MEMBERS, member.name(), None);
        }
        let (now, before) = (roster.decrees(), saved.decrees());
        for index in (0..now.len().max(before.len())).filter(|at| now.get(*at) != before.get(*at)) {
            batch.set(&DECREES, format!("{index:010}"), now.get(index).map(|decree| &**decree));
        }
        self.database.commit(&batch)
    }

    /// Begins a new generation of this site, at these addresses, and returns the roster with it.
    pub fn announce(&self, addresses: Vec<String>, is_client: bool) -> Result<(Member, Roster)> {
        let saved = self.roster()?;
        // The clock only helps a folder that was restored from a backup to get ahead of its past.
        let clock = gridlore_model::wall_clock().as_secs();
        let generation = saved.get(self.name()).map_or(1, |me| clock.max(me.generation() + 1));
        let me = Member::new(
            self.identity.certificate.clone(),
            self.identity.key.sign(Contact { is_client, ..Contact::new(generation, addresses) }),
        );
        let mut roster = saved.clone();
        roster.learn(me.clone()).map_err(crate::setup::refused)?;
        self.save_roster(&roster, &saved)?;
        Ok((me, roster))
    }

    pub fn set_guests(&self, SetGuests { allow, deny }: SetGuests) -> Result<Settings> {
        let settings = Settings::read(&self.folder)?;
        if settings.slurm.is_some() {
            return Err(Error::bad_input(
                "a Slurm site runs the jobs of those whom `[[slurm.users]]` maps in site.toml; `gridlore ban` stops one at once",
            ));
        }
        let mut guests = settings.jobs.guests.clone();
        for denied in &deny {
            let covers = |allowed: &Guests| match (denied, allowed) {
                (Guests::Site(site), Guests::User(user)) => user.site == *site,
                _ => *denied == Guests::Everyone || denied == allowed,
            };
            guests.retain(|allowed| !covers(allowed));
            let wider = guests.iter().find(|allowed| match (denied, allowed) {
                (Guests::User(user), Guests::Site(site)) => user.site == *site,
                _ => **allowed == Guests::Everyone,
            });
            if let Some(wider) = wider {
                return Err(Error::bad_input(format!(
                    "`{denied}` would still be allowed by `{wider}`; deny that, and allow the others by name"
                )));
            }
        }
        for allowed in allow {
            guests.extend((!guests.contains(&allowed)).then_some(allowed));
        }
        if guests == settings.jobs.guests {
            return Ok(settings);
        }
        settings::change(
            &self.folder,
            &settings::one(
                "jobs",
                "guests",
                guests.iter().map(Guests::to_string).collect::<Vec<_>>(),
            ),
        )
    }

    /// Answers the requests that need no peer, as the peer would over its socket.
    pub fn answer_alone(&self, request: Request) -> Option<Vec<u8>> {
        Some(match request {
            Request::Invite(invite) => encode_reply::<crate::api::Invite>(
                self.roster().and_then(|roster| self.invite(&roster, &[], &invite)),
            ),
            Request::SetGuests(change) => encode_reply::<SetGuests>(
                self.set_guests(change).map(|settings| settings.jobs.guests),
            ),
            Request::Load(load) => encode_reply::<crate::api::Load>(self.revise_alone(load.into())),
            Request::Unload(unload) => {
                encode_reply::<crate::api::Unload>(self.revise_alone(unload.into()))
            }
            _ => return None,
        })
    }
}

pub fn encode_reply<C: Call>(reply: Result<C::Reply>) -> Vec<u8> {
    codec::frame(crate::api::FORMAT, &reply)
}

pub fn decode_reply<C: Call>(frame: &[u8]) -> Result<C::Reply> {
    codec::decode::<Result<C::Reply>>(crate::api::FORMAT, frame.get(4..).unwrap_or_default())
        .doing("read the peer's answer")?
}
