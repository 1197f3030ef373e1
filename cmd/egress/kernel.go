package main

import "fastlet-egress/nft"

func (d *daemon) installClosedTable() (err error) {
	if d.table, err = nft.Open(d.kernel()); err == nil {
		d.hadTable, err = d.table.EnsureClosed()
	}
	return err
}
