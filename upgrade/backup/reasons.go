package backup

import "github.com/quorate-go/quorate/upgrade"

// ReasonExportFailed means that an export could not write its output or its temporary files. Check the free disk space.
const ReasonExportFailed upgrade.Reason = "BackupExportFailed"
