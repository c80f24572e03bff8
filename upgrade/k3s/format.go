package k3s

// The strings in this file are stored in journals, in the cluster or on machines, and must not change.
// See docs/formats.md.

// Step names. The last %s is the machine's name, the label of its slot, or the backup's path.
const (
	stepCheckMachines   = "check the machines and binaries"
	stepWaitForLock     = "wait for other runs"
	stepCheckDatastore  = "check the datastore with the token of %s"
	stepStage           = "stage the binary on %s"
	stepBackUp          = "back up the datastore to %s"
	stepBackUpToken     = "back up the server token"
	stepLock            = "lock the cluster"
	stepRepeatPreflight = "repeat the preflight under the lock"
	stepRecordBaseline  = "look at %s"
	stepInstall         = "install %s on %s"
	stepCommit          = "put %s back in service"
)

// serverSlotFormat is the label of a dynamic slot. It takes the 1-based index.
const serverSlotFormat = "server %d"

// Action IDs.
const (
	actionStage          = "copy"
	actionRemoveStaged   = "remove"
	actionStageImages    = "copy-images"
	actionBackUp         = "backup"
	actionRemoveCopies   = "remove-copies"
	actionBackUpToken    = "save"
	actionLock           = "lock"
	actionUnlock         = "unlock"
	actionRecordBaseline = "note"
	actionSwap           = "swap"
	actionRestart        = "restart"
	actionUndoSwap       = "swap-back"
	actionUndoRestart    = "restart-old"
	actionCommit         = "keep"
)

// The memo of actionRecordBaseline.
const (
	memoMachine    = "machine"
	memoVersion    = "version"
	memoNewVersion = "new version"
	// memoEtcdVersion is set if the server has an etcd member.
	memoEtcdVersion = "etcd version"
	// memoDrainMode is a [DrainMode]. A baseline without it means DrainAlways.
	memoDrainMode = "drain mode"
	// memoNotStartedImages holds the result of listNotStartedImages, separated by spaces.
	memoNotStartedImages = "images not started"
	// memoStaticPods holds the names of RKE2's static pods, separated by spaces.
	memoStaticPods = "static pods"
	// With Upgrade.Install, these two hold versions instead of digests.
	memoOldDigest = "old binary"
	memoNewDigest = "new binary"
	// memoUpToDate is set to memoTrue if the machine needs no change.
	memoUpToDate = "current"
	memoTrue     = "yes"
	// memoSigningKeys holds the digest of the service account keys that a server publishes.
	memoSigningKeys = "service-account keys"
)

// caFileNames are the CA certificates in a server's tls directory. Each name is also the memo key of the file's digest.
var caFileNames = []string{"server-ca.crt", "client-ca.crt", "request-header-ca.crt"}

// The cluster lock is a ConfigMap in kube-system.
const (
	lockName        = "quorate-lock"
	lockKeyRunID    = "runID"
	lockKeyPipeline = "pipeline"
)

// cordonOwner does not depend on the run or the version, so that any later run can remove a leftover cordon.
const cordonOwner = "k3s upgrade"

// File names.
const (
	// stagedFileFormat takes the base name of [Machine.Path] and the run ID.
	stagedFileFormat = ".%s.next%s"
	// imagesFileFormat takes the version and the base name of [Binary.ImagesPath].
	imagesFileFormat = "%s-%s"
	// sqliteCopyFormat takes the run ID.
	sqliteCopyFormat   = ".quorate-%s"
	previousFileSuffix = ".previous"
	tokenBackupSuffix  = ".token"
)
