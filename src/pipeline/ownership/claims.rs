//! Records a pipeline's claims in the target's ownership registries, and finds those of other pipelines.
//!
//! A lease holder claims an output's scope before it commits the output's record, and therefore before it writes any
//! entry. A registry is replaced by compare-and-set, so of two pipelines that start at once, only one gets the claim.
//! Because the claimant holds its lease by then, its checkpoint shows whether it is still running.
//!
//! A pipeline writes only to the registries of the namespaces that hold its entries. Key prefixes can be nested, so it
//! also reads the registries of other prefixes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    error::{Disposition, Error, ErrorKind, Result},
    model::{OutputRecord, Scope, is_field_removal},
    pipeline::PipelineSpec,
    sink::OwnerStore,
    state::{Access, Claim, LaneFiles, Owner, OwnerRegistry, StoredCheckpoint},
};

/// Output records, keyed by output id.
pub type OutputRecords = BTreeMap<String, OutputRecord>;

/// Registries, keyed by namespace. Every pipeline stores them in this order, so two cannot each win one of them.
type Registries = BTreeMap<String, OwnerRegistry>;

pub enum ClaimOutcome {
    /// The registries contain the claims.
    Held,
    /// Another pipeline has taken over an output that the committed checkpoint still has.
    Revoked,
    /// Another pipeline holds a conflicting claim. The error names it.
    Refused(Error),
}

enum OwnerStatus {
    Running,
    Stopped,
    /// Its checkpoint was deleted.
    Removed,
    /// Its checkpoint cannot be read.
    Unknown,
}

pub struct ClaimClient {
    pipeline: Arc<PipelineSpec>,
    store: Box<dyn OwnerStore>,
}

impl ClaimClient {
    /// Returns `None` if the target stores no entries.
    pub fn new(pipeline: &Arc<PipelineSpec>) -> Option<Self> {
        Some(Self { store: pipeline.target.create_owner_store()?, pipeline: pipeline.clone() })
    }

    /// Returns a client with a new connection.
    pub fn reconnect(&self) -> Option<Self> {
        Self::new(&self.pipeline)
    }

    /// Returns the claims that the outputs with `records` need.
    pub fn build_claims(&self, records: &OutputRecords) -> Vec<Claim> {
        let maintained_records = records.iter().filter(|(id, record)| !record.is_retired || is_field_removal(id));
        maintained_records.filter_map(|(id, record)| self.build_claim(id, record)).collect()
    }

    pub fn build_claim(&self, id: &str, record: &OutputRecord) -> Option<Claim> {
        Some(Claim {
            output: id.to_owned(),
            mapping: record.mapping.clone(),
            access: Access::from_format(&record.destination.format)?,
            scope: self.pipeline.target.resolve_scope(&record.destination.scope),
        })
    }

    /// Removes from `records` the outputs that another pipeline has taken over.
    pub async fn remove_revoked_outputs(&mut self, records: &mut Arc<OutputRecords>) -> Result<()> {
        let registries = self.load_own_registries(&[&**records]).await?;
        for id in self.iter_own_entries(&registries).flat_map(|owner| &owner.revoked_outputs) {
            Arc::make_mut(records).remove(id);
        }
        Ok(())
    }

    /// Returns an error for each of `records` that could not be claimed. `committed` are the checkpoint's records.
    pub async fn check_claims(&mut self, records: &OutputRecords, committed: &OutputRecords) -> Result<Vec<Error>> {
        let claims = self.build_claims(records);
        let mut registries = self.load_own_registries(&[records]).await?;
        let mut namespaces = self.store.list_enclosing_namespaces().await?;
        if claims.iter().any(|claim| is_new_output(&claim.output, committed)) {
            namespaces.extend(self.store.list_nested_namespaces().await?);
        }
        self.add_readable_registries(&mut registries, namespaces).await?;
        self.resolve_conflicts(&claims, committed, &mut registries).await
    }

    /// Replaces this pipeline's claims with those of `records`. `committed` are the checkpoint's records.
    pub async fn update_claims(&mut self, records: &OutputRecords, committed: &OutputRecords) -> Result<ClaimOutcome> {
        let claims = self.build_claims(records);
        'attempt: loop {
            let mut registries = self.load_own_registries(&[records, committed]).await?;
            let is_committed = |id: &String| committed.contains_key(id);
            if self.iter_own_entries(&registries).any(|owner| owner.revoked_outputs.iter().any(is_committed)) {
                return Ok(ClaimOutcome::Revoked);
            }
            let enclosing_namespaces = self.store.list_enclosing_namespaces().await?;
            self.add_readable_registries(&mut registries, enclosing_namespaces).await?;
            let loaded_registries = registries.clone();
            if let Some(error) = self.resolve_conflicts(&claims, committed, &mut registries).await?.pop() {
                // A pipeline that has never run was started by mistake, as if the preflight had refused it.
                let kind = if committed.is_empty() { ErrorKind::OtherOwner } else { ErrorKind::InUse };
                return Ok(ClaimOutcome::Refused(error.with_kind(kind)));
            }
            for (namespace, mut registry) in registries {
                self.replace_own_entry(&mut registry, &namespace, &claims);
                if registry != loaded_registries[&namespace] && !registry.save(&mut *self.store, &namespace).await? {
                    continue 'attempt;
                }
            }
            return Ok(ClaimOutcome::Held);
        }
    }

    /// Removes this pipeline from the registries that hold the claims of `records`. Its checkpoint must have no active
    /// output, because that would resume without a reload after another pipeline has written its entries.
    pub async fn release_claims(&mut self, records: &OutputRecords) -> Result<()> {
        for namespace in self.list_own_namespaces(&[records]) {
            loop {
                let mut registry = OwnerRegistry::load(&mut *self.store, &namespace).await?;
                let owner_count = registry.owners.len();
                registry.owners.retain(|owner| !self.is_same_lane(owner));
                if registry.owners.len() == owner_count || registry.save(&mut *self.store, &namespace).await? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Returns the other pipelines that may have entries in the scopes of `records`.
    pub async fn list_other_owners(&mut self, records: &OutputRecords) -> Result<Vec<Owner>> {
        let mut registries = self.load_own_registries(&[records]).await?;
        let mut namespaces = self.store.list_enclosing_namespaces().await?;
        namespaces.extend(self.store.list_nested_namespaces().await?);
        self.add_readable_registries(&mut registries, namespaces).await?;
        let owners = registries.into_values().flat_map(|registry| registry.owners);
        Ok(owners.filter(|owner| !self.is_same_lane(owner)).collect())
    }

    /// Returns the namespace whose registry holds the claims on the resolved `scope`.
    fn locate_scope<'a>(&'a self, scope: &'a Scope) -> &'a str {
        match scope {
            Scope::Collection { database: Some(database), .. } => database,
            Scope::Collection { database: None, .. } | Scope::Keys { .. } => self.store.get_namespace(),
        }
    }

    fn list_own_namespaces(&self, record_sets: &[&OutputRecords]) -> BTreeSet<String> {
        let mut namespaces = BTreeSet::from([self.store.get_namespace().to_owned()]);
        for record in record_sets.iter().flat_map(|records| records.values()) {
            if let scope @ Scope::Collection { .. } = &record.destination.scope {
                namespaces.insert(self.locate_scope(&self.pipeline.target.resolve_scope(scope)).to_owned());
            }
        }
        namespaces
    }

    async fn load_own_registries(&mut self, record_sets: &[&OutputRecords]) -> Result<Registries> {
        let mut registries = Registries::new();
        let namespaces = self.list_own_namespaces(record_sets);
        self.add_readable_registries(&mut registries, Vec::from_iter(namespaces)).await?;
        Ok(registries)
    }

    /// Loads the registries of `namespaces`. A registry that the user may not read is loaded as an empty one, which
    /// fails only if it must be stored. The user may have lost access to the database of a retired output, for example.
    async fn add_readable_registries(&mut self, registries: &mut Registries, namespaces: Vec<String>) -> Result<()> {
        for namespace in namespaces {
            let registry = match OwnerRegistry::load(&mut *self.store, &namespace).await {
                Err(error) if error.kind == ErrorKind::PermissionDenied && namespace != self.store.get_namespace() => {
                    OwnerRegistry::default()
                }
                registry => registry?,
            };
            registries.insert(namespace, registry);
        }
        Ok(())
    }

    fn is_own_entry(&self, owner: &Owner) -> bool {
        owner.pipeline == self.pipeline.id && owner.namespace == self.store.get_namespace()
    }

    fn iter_own_entries<'a>(&self, registries: &'a Registries) -> impl Iterator<Item = &'a Owner> {
        registries.values().flat_map(|registry| &registry.owners).filter(|owner| self.is_own_entry(owner))
    }

    /// Returns whether `owner` is any consumer slot of this pipeline.
    fn is_same_lane(&self, owner: &Owner) -> bool {
        owner.pipeline.with_consumer_slot(self.pipeline.id.consumer_slot) == self.pipeline.id
            && owner.namespace == self.store.get_namespace()
    }

    /// Returns whether `owner` is a pipeline of this deployment that has run with this state directory. The preflight
    /// checks such pipelines against each other, and an output may move between them.
    fn is_sibling(&self, owner: &Owner) -> Result<bool> {
        if owner.pipeline.deployment != self.pipeline.id.deployment {
            return Ok(false);
        }
        let address = self.store.open_peer(&owner.namespace, owner.pipeline.clone()).address();
        let states = LaneFiles::new(&self.pipeline.state_dir, &owner.pipeline).list_states()?;
        Ok(states.iter().any(|state| state.target_address == address))
    }

    fn replace_own_entry(&self, registry: &mut OwnerRegistry, namespace: &str, claims: &[Claim]) {
        let own_entry = Owner {
            pipeline: self.pipeline.id.clone(),
            namespace: self.store.get_namespace().to_owned(),
            claims: claims.iter().filter(|claim| self.locate_scope(&claim.scope) == namespace).cloned().collect(),
            revoked_outputs: BTreeSet::new(),
        };
        match registry.owners.iter_mut().find(|owner| self.is_own_entry(owner)) {
            Some(owner) => *owner = own_entry,
            None => registry.owners.push(own_entry),
        }
        registry.owners.retain(|owner| !owner.claims.is_empty() || !owner.revoked_outputs.is_empty());
    }

    /// Revokes each claim in `registries` that conflicts with one of `claims` and may be taken over. Returns an error
    /// for each other conflict.
    async fn resolve_conflicts(
        &mut self,
        claims: &[Claim],
        committed: &OutputRecords,
        registries: &mut Registries,
    ) -> Result<Vec<Error>> {
        let held_claims: BTreeMap<_, _> = self
            .iter_own_entries(registries)
            .flat_map(|owner| &owner.claims)
            .map(|claim| (claim.output.clone(), claim.clone()))
            .collect();
        let own_namespace = self.store.get_namespace().to_owned();
        let mut errors = Vec::new();
        for (namespace, registry) in registries {
            for owner in &mut registry.owners {
                if self.is_same_lane(owner) || self.is_sibling(owner)? {
                    continue;
                }
                // A held claim was checked when it was stored. Only another prefix can have gained a conflicting one.
                let rechecks_held_claims =
                    *namespace != own_namespace && owner.pipeline.deployment != self.pipeline.id.deployment;
                for claim in claims {
                    if !rechecks_held_claims && held_claims.get(&claim.output) == Some(claim) {
                        continue;
                    }
                    errors.extend(self.take_over(claim, committed, owner).await?);
                }
            }
        }
        Ok(errors)
    }

    /// Revokes the claims of `owner` that conflict with `claim`, or returns the error that explains why it may not.
    async fn take_over(
        &mut self,
        claim: &Claim,
        committed: &OutputRecords,
        owner: &mut Owner,
    ) -> Result<Option<Error>> {
        let Some(conflict) = owner.claims.iter().find(|other| claim.conflicts_with(other)) else { return Ok(None) };
        let output = self.pipeline.outputs.iter().find(|output| output.id == claim.output).cloned();
        // An output that has run is not reloaded, so it must not take over entries that another pipeline has written.
        let may_adopt = output.as_ref().is_some_and(|output| output.adopt) && is_new_output(&claim.output, committed);
        let status = match self.fetch_owner_status(owner).await? {
            OwnerStatus::Removed => None,
            OwnerStatus::Stopped if may_adopt => None,
            OwnerStatus::Stopped => Some("is not running now"),
            OwnerStatus::Running => Some("is running"),
            OwnerStatus::Unknown => Some("may be running"),
        };
        if let Some(status) = status {
            let error = build_conflict_error(&self.pipeline, claim, owner, conflict, status);
            return Ok(Some(match output {
                Some(output) => error.with_location(output.location.clone()),
                None => error,
            }));
        }
        let revoked_claims = owner.claims.extract_if(.., |other| claim.conflicts_with(other));
        owner.revoked_outputs.extend(revoked_claims.map(|other| other.output));
        Ok(None)
    }

    async fn fetch_owner_status(&mut self, owner: &Owner) -> Result<OwnerStatus> {
        let mut sink = self.store.open_peer(&owner.namespace, owner.pipeline.clone()).create_sink();
        match StoredCheckpoint::load(&mut *sink).await {
            Ok(Some(stored)) if stored.has_active_holder() => Ok(OwnerStatus::Running),
            Ok(Some(_)) => Ok(OwnerStatus::Stopped),
            Ok(None) => Ok(OwnerStatus::Removed),
            Err(error) if error.disposition == Disposition::Transient => Err(error),
            Err(_) => Ok(OwnerStatus::Unknown),
        }
    }
}

fn is_new_output(id: &str, committed: &OutputRecords) -> bool {
    committed.get(id).is_none_or(|record| record.is_retired)
}

fn build_conflict_error(
    pipeline: &PipelineSpec,
    claim: &Claim,
    owner: &Owner,
    conflict: &Claim,
    status: &str,
) -> Error {
    let deployment = &owner.pipeline.deployment;
    let message = format!(
        "`{}` in target `{}` overlaps `{}`, which the deployment `{deployment}` owns (its mapping `{}`, in its target \
         `{}`); that deployment {status}, and nothing was changed",
        claim.output, pipeline.id, conflict.output, conflict.mapping, owner.pipeline
    );
    Error::configuration(message).with_help(format!(
        "choose another key or collection. To hand the entries over, stop `{deployment}` or remove the output from its \
         mappings, and then add the output here with `adopt = true`; `replicate purge --yes` in `{deployment}` deletes \
         the entries of a removed output instead"
    ))
}
