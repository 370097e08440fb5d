//! The MongoDB error codes that have a known disposition. Any other code is retried, and isolated if it repeats.

use crate::error::Disposition;

/// Variants have the names in MongoDB's `error_codes.yml`, except for the codes that it does not name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
#[repr(i32)]
pub enum ErrorCode {
    BadValue = 2,
    HostUnreachable = 6,
    HostNotFound = 7,
    FailedToParse = 9,
    CannotMutateObject = 10,
    Unauthorized = 13,
    TypeMismatch = 14,
    Overflow = 15,
    AuthenticationFailed = 18,
    InvalidBson = 22,
    LockTimeout = 24,
    NamespaceNotFound = 26,
    PathNotViable = 28,
    ConflictingUpdateOperators = 40,
    CursorNotFound = 43,
    LockBusy = 46,
    NamespaceExists = 48,
    MaxTimeMsExpired = 50,
    DollarPrefixedFieldName = 52,
    InvalidIdField = 53,
    InvalidDbRef = 55,
    EmptyFieldName = 56,
    DottedFieldName = 57,
    ShardKeyNotFound = 61,
    StaleShardVersion = 63,
    WriteConcernFailed = 64,
    MultipleErrorsOccurred = 65,
    ImmutableField = 66,
    CannotCreateIndex = 67,
    ShardNotFound = 70,
    ReplicaSetNotFound = 71,
    InvalidNamespace = 73,
    NoProgressMade = 82,
    RemoteResultsUnavailable = 83,
    IndexOptionsConflict = 85,
    IndexKeySpecsConflict = 86,
    NetworkTimeout = 89,
    CallbackCanceled = 90,
    ShutdownInProgress = 91,
    NotYetInitialized = 94,
    WriteConflict = 112,
    ConflictingOperationInProgress = 117,
    DocumentValidationFailure = 121,
    FailedToSatisfyReadPreference = 133,
    ReadConcernMajorityNotAvailableYet = 134,
    PooledConnectionsDropped = 145,
    ExceededMemoryLimit = 146,
    StaleEpoch = 150,
    CommandNotSupportedOnView = 166,
    CannotIndexParallelArrays = 171,
    QueryPlanKilled = 175,
    PrimarySteppedDown = 189,
    ReplicaSetMonitorRemoved = 199,
    CannotBuildIndexKeys = 201,
    NetworkInterfaceExceededTimeLimit = 202,
    ShardingStateNotInitialized = 203,
    KeyNotFound = 211,
    DatabaseDropPending = 215,
    ElectionInProgress = 216,
    CursorKilled = 237,
    StaleDbVersion = 249,
    ExceededTimeLimit = 262,
    IndexBuildAborted = 276,
    ClientDisconnect = 279,
    CollectionUuidMismatch = 361,
    TemporarilyUnavailable = 365,
    UserWritesBlocked = 371,
    ResourceExhausted = 402,
    AdmissionQueueOverflow = 433,
    RateLimitExceeded = 449,
    IngressRequestRateLimitExceeded = 462,
    AtlasError = 8000,
    SocketException = 9001,
    NotWritablePrimary = 10107,
    BsonObjectTooLarge = 10334,
    DuplicateKey = 11000,
    InterruptedAtShutdown = 11600,
    Interrupted = 11601,
    InterruptedDueToReplStateChange = 11602,
    BackgroundOperationInProgressForDatabase = 12586,
    BackgroundOperationInProgressForNamespace = 12587,
    GeoValueNotNumeric = 13026,
    GeoPointOutOfBounds = 13027,
    GeoFieldIncomplete = 13068,
    DatabaseDifferCase = 13297,
    StaleConfig = 13388,
    NotPrimaryNoSecondaryOk = 13435,
    NotPrimaryOrSecondary = 13436,
    OutOfDiskSpace = 14031,
    /// Sent by Azure Cosmos DB.
    RequestRateTooLarge = 16500,
    AmbiguousFieldNameInArray = 16746,
    CannotExtractGeoKeys = 16755,
    MalformedGeometry = 16756,
    HashedIndexOnArray = 16766,
    LanguageOverrideNotString = 17261,
    LanguageOverrideUnsupported = 17262,
    KeyTooLong = 17280,
    UpdatedDocumentTooLarge = 17419,
    UpsertedDocumentTooLarge = 17420,
    CompoundWildcardIndexOnArray = 7246301,
}

impl ErrorCode {
    /// Returns the disposition for this code, or `None` for an error that affects only one document.
    #[rustfmt::skip]
    pub fn disposition(self) -> Option<Disposition> {
        use ErrorCode::*;
        match self {
            // Errors that affect only one document: invalid values, field names, depth or size, a validator failure,
            // or a value that an index cannot store.
            BadValue | FailedToParse | CannotMutateObject | TypeMismatch | Overflow | InvalidBson | PathNotViable
            | ConflictingUpdateOperators | DollarPrefixedFieldName | InvalidIdField | InvalidDbRef | EmptyFieldName
            | DottedFieldName | ShardKeyNotFound | ImmutableField | DocumentValidationFailure
            | CannotIndexParallelArrays | CannotBuildIndexKeys | BsonObjectTooLarge | DuplicateKey | GeoValueNotNumeric
            | GeoPointOutOfBounds | GeoFieldIncomplete | AmbiguousFieldNameInArray | CannotExtractGeoKeys
            | MalformedGeometry | HashedIndexOnArray | LanguageOverrideNotString | LanguageOverrideUnsupported
            | KeyTooLong | UpdatedDocumentTooLarge | UpsertedDocumentTooLarge | CompoundWildcardIndexOnArray => None,
            // Network errors, shutdowns, elections and interrupted operations.
            HostUnreachable | HostNotFound | NetworkTimeout | ShutdownInProgress | FailedToSatisfyReadPreference
            | ReadConcernMajorityNotAvailableYet | PrimarySteppedDown | ExceededTimeLimit | ClientDisconnect
            | SocketException | NotWritablePrimary | InterruptedAtShutdown | Interrupted
            | InterruptedDueToReplStateChange | NotPrimaryNoSecondaryOk | NotPrimaryOrSecondary
                => Some(Disposition::Transient),
            // Lock conflicts, timeouts, exhausted resources, and concurrently modified collections or cursors.
            LockTimeout | NamespaceNotFound | CursorNotFound | LockBusy | MaxTimeMsExpired | WriteConcernFailed
            | WriteConflict | ConflictingOperationInProgress | ExceededMemoryLimit | QueryPlanKilled
            | NetworkInterfaceExceededTimeLimit | DatabaseDropPending | CursorKilled | IndexBuildAborted
            | CollectionUuidMismatch | TemporarilyUnavailable | UserWritesBlocked | IngressRequestRateLimitExceeded
            | BackgroundOperationInProgressForDatabase | BackgroundOperationInProgressForNamespace | OutOfDiskSpace
            | ResourceExhausted | AdmissionQueueOverflow | RateLimitExceeded | RequestRateTooLarge | NamespaceExists
                => Some(Disposition::Transient),
            // A router cannot reach a shard, or has stale routing metadata during a chunk migration.
            StaleShardVersion | MultipleErrorsOccurred | ShardNotFound | ReplicaSetNotFound | NoProgressMade
            | RemoteResultsUnavailable | CallbackCanceled | NotYetInitialized | PooledConnectionsDropped | StaleEpoch
            | ReplicaSetMonitorRemoved | ShardingStateNotInitialized | KeyNotFound | ElectionInProgress | StaleDbVersion
            | StaleConfig => Some(Disposition::Transient),
            // Incorrect credentials, privileges, names or index definitions.
            Unauthorized | AuthenticationFailed | CannotCreateIndex | InvalidNamespace | IndexOptionsConflict
            | IndexKeySpecsConflict | CommandNotSupportedOnView | AtlasError | DatabaseDifferCase
                => Some(Disposition::Configuration),
        }
    }
}
