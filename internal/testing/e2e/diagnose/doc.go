// Package diagnose tests packages skew and upgrade/diagnose, and the doctor example, on real servers.
package diagnose
