//! Orders conflicting writes so that each follows the write that frees its value.

/// The document that has the value which a conflicting write needs.
#[derive(Clone, Copy)]
pub enum Holder {
    /// No holder was found, usually because the value has been freed since the write failed.
    Unknown,
    /// The document of the conflicting write with this index.
    Pending(usize),
    /// A document that has no pending write.
    Settled,
}

/// Each field lists indexes of conflicting writes.
#[derive(Debug, Default, PartialEq)]
pub struct WriteOrder {
    /// The writes that can succeed in this order, once the documents of `cycle_starts` have released their values.
    pub writable: Vec<usize>,
    /// One write of each cycle.
    pub cycle_starts: Vec<usize>,
    /// The writes whose chain of holders ends at a `Holder::Settled`.
    pub blocked: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    Unvisited,
    InChain,
    Writable,
    Blocked,
}

impl WriteOrder {
    /// Computes the order for writes that are blocked by `holders`, which is indexed by write.
    pub fn compute(holders: &[Holder]) -> Self {
        let mut order = Self::default();
        let mut visits = vec![Visit::Unvisited; holders.len()];
        for first_index in 0..holders.len() {
            let mut chain = Vec::new();
            let mut holder = Holder::Pending(first_index);
            let verdict = loop {
                let index = match holder {
                    Holder::Unknown => break Visit::Writable,
                    Holder::Settled => break Visit::Blocked,
                    Holder::Pending(index) => index,
                };
                match visits[index] {
                    Visit::Unvisited => {}
                    Visit::InChain => {
                        order.cycle_starts.push(index);
                        break Visit::Writable;
                    }
                    verdict => break verdict,
                }
                visits[index] = Visit::InChain;
                chain.push(index);
                holder = holders[index];
            };
            let list = if verdict == Visit::Writable { &mut order.writable } else { &mut order.blocked };
            for index in chain.into_iter().rev() {
                visits[index] = verdict;
                list.push(index);
            }
        }
        order
    }
}
