module holder

go 1.18
