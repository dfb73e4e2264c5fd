//! Who is a member: keys, invitations, certificates and the roster. Nothing here does I/O.
//!
//! An admin signs a [`Voucher`] for one name and a one-off key. The invitation carries that key, and
//! with it the joiner certifies a key that it made itself, so no site's own key ever travels.

mod authority;
mod certificate;
mod invitation;
mod keys;
mod mandate;
mod roster;

pub use authority::{Admin, Appointment, Decree, MAX_CHAIN};
pub use certificate::{Certificate, Voucher};
pub use invitation::{Invitation, InvitationError};
pub use keys::{PublicKey, SecretKey, Signable, Signed};
pub use mandate::Mandate;
pub use roster::{Contact, MAX_ADDRESSES, MAX_RELAYS, Member, Refusal, Roster};
